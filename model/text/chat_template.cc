#include "model/text/chat_template.h"

#include <map>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "model/text/jinja/interpreter.h"
#include "model/text/jinja/json.h"
#include "model/text/jinja/operators.h"
#include "model/text/jinja/parser.h"
#include "model/text/jinja/strings.h"
#include "model/text/jinja/value.h"
#include "model/text/tokenizer_spec.h"

namespace turnout {
namespace {

using jinja::Dict;
using jinja::Fail;
using jinja::List;
using jinja::Value;
using enum Value::Type;

// Put after a message that is to be continued, to find its end in the prompt. The space shows whether the
// template trims messages.
constexpr std::string_view kOpenEnd = "OPEN_END_OF_THE_FINAL_MESSAGE ";

// Empty text counts as an empty value.
Value ParsePart(std::string_view name, std::string_view json, const Value& empty) {
  if (json.empty()) return empty;
  const absl::StatusOr<Value> value = jinja::ParseJson(json);
  if (!value.ok()) Fail("cannot read ", name, ": ", value.status().message());
  if (!value->present()) return empty;
  if (value->type() != empty.type()) Fail(name, " must be a JSON ", empty.is_list() ? "array" : "object");
  return *value;
}

Value With(const Value& object, std::string_view key, Value value) {
  Dict dict = object.dict();
  dict.Set(key, std::move(value));
  return Value(std::move(dict));
}

Value ContentText(const Value& content) {
  if (!content.defined()) return Value::String("");
  if (content.is_string()) return content;
  if (!content.is_list()) Fail("a message's content must be a string or a list of text parts");
  List texts;
  for (const Value& part : content.list()) {
    texts.push_back(jinja::GetAttribute(part, "text"));
    if (!texts.back().is_string()) Fail("a message's content may have only text parts");
  }
  return jinja::Join(MarkedText("\n", /*marked=*/true), texts);
}

// Clients send arguments as a JSON string, and templates expect an object. Any other string stays as it is.
Value WithParsedArguments(const Value& call) {
  const Value function = jinja::GetAttribute(call, "function");
  if (!function.is(kDict)) return call;
  const Value text = function.dict().Get("arguments");
  if (!text.is_string()) return call;
  const absl::StatusOr<Value> arguments = jinja::ParseJson(text.IsTrue() ? text.str() : "{}");
  if (!arguments.ok() || !arguments->is(kDict)) return call;
  return With(call, "function", With(function, "arguments", *arguments));
}

Value PrepareMessage(const Value& given, bool knows_developer) {
  if (!given.is(kDict) || !given.dict().Get("role").is_string())
    Fail("each message must be an object with a role");
  Dict message;
  for (const auto& [key, value] : given.dict().entries()) {
    // Templates ask whether 'tool_calls' is in a message, not whether there are any.
    if (value.present() && (key.str() != "tool_calls" || value.IsTrue())) message.Set(key, value);
  }
  if (!knows_developer && message.Get("role").str() == "developer")
    message.Set("role", Value::String("system"));
  message.Set("content", ContentText(message.Get("content")));
  if (const Value calls = message.Get("tool_calls"); calls.is_list()) {
    List parsed;
    for (const Value& call : calls.list()) parsed.push_back(WithParsedArguments(call));
    message.Set("tool_calls", Value(std::move(parsed)));
  }
  return Value(std::move(message));
}

Value PrepareMessages(const Conversation& conversation, bool knows_developer) {
  List messages = ParsePart("the messages", conversation.messages_json, Value(List())).list();
  if (messages.empty()) Fail("there are no messages");
  for (Value& message : messages) message = PrepareMessage(message, knows_developer);
  if (conversation.continue_final_message) {
    const List parts = {messages.back().dict().Get("content"), Value::String(std::string(kOpenEnd))};
    messages.back() = With(messages.back(), "content", jinja::Join({}, parts));
  }
  return Value(std::move(messages));
}

MarkedText CutAtOpenEnd(const MarkedText& prompt) {
  const std::string_view text = prompt.str();
  const size_t end = text.rfind(jinja::StripRight(kOpenEnd));
  if (end == std::string_view::npos) Fail("it leaves out the message that is to be continued");
  return prompt.Slice(
      0, text.substr(end).starts_with(kOpenEnd) ? end : jinja::StripRight(text.substr(0, end)).size());
}

absl::Status ToStatus(const jinja::Error& error) {
  return absl::InvalidArgumentError(absl::StrCat("chat template: ", error.what()));
}

}  // namespace

struct ChatTemplate::Parts {
  // `sources` are by name, as ReadChatTemplates returns them.
  static absl::StatusOr<ChatTemplate> Compile(std::map<std::string, std::string> sources,
                                              const Tokenizer& tokenizer) {
    auto parts = std::make_shared<Parts>(Parts{.tokenizer = tokenizer, .source = sources["default"]});
    parts->knows_developer =
        absl::StrContains(parts->source, "'developer'") || absl::StrContains(parts->source, "\"developer\"");
    try {
      parts->root = jinja::Parse(parts->source);
      if (sources.contains("tool_use")) parts->root_with_tools = jinja::Parse(sources["tool_use"]);
    } catch (const jinja::Error& error) {
      return ToStatus(error);
    }
    return ChatTemplate(std::move(parts));
  }

  MarkedText Render(const Conversation& conversation) const {
    Dict variables;
    for (const auto& [name, token] : tokenizer.named_tokens()) variables.Set(name, Value::String(token));
    variables.Set("documents", Value::None());
    const Value kwargs = ParsePart("the template's variables", conversation.kwargs_json, Value(Dict()));
    for (const auto& [name, value] : kwargs.dict().entries()) variables.Set(name, value);
    const Value tools = ParsePart("the tools", conversation.tools_json, Value(List()));
    variables.Set("tools", tools.IsTrue() ? tools : Value::None());
    variables.Set("messages", PrepareMessages(conversation, knows_developer));
    variables.Set("add_generation_prompt",
                  Value::Bool(conversation.add_generation_prompt && !conversation.continue_final_message));

    MarkedText prompt = jinja::Render(tools.IsTrue() && root_with_tools ? *root_with_tools : root, variables,
                                      conversation.now);
    if (conversation.continue_final_message) prompt = CutAtOpenEnd(prompt);
    return conversation.parse_control_tokens ? MarkedText(prompt.str()) : prompt;
  }

  Tokenizer tokenizer;
  std::string source;
  bool knows_developer = false;
  jinja::Node root;
  std::optional<jinja::Node> root_with_tools;
};

ChatTemplate::ChatTemplate(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

absl::StatusOr<ChatTemplate> ChatTemplate::Load(const std::filesystem::path& folder,
                                                const Tokenizer& tokenizer) {
  ASSIGN_OR_RETURN(auto sources, ReadChatTemplates(folder));
  return Parts::Compile(std::move(sources), tokenizer);
}

absl::StatusOr<ChatTemplate> ChatTemplate::FromSource(std::string source, const Tokenizer& tokenizer) {
  return Parts::Compile({{"default", std::move(source)}}, tokenizer);
}

ChatTemplate ChatTemplate::StandIn(const Tokenizer& tokenizer) {
  return FromSource(
             "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
             "{{ 'assistant:' if add_generation_prompt }}",
             tokenizer)
      .value();
}

absl::StatusOr<MarkedText> ChatTemplate::Render(const Conversation& conversation) const {
  if (source().empty()) {
    return absl::InvalidArgumentError("this model has no chat template; send it a text prompt instead");
  }
  try {
    return parts_->Render(conversation);
  } catch (const jinja::Error& error) {
    return ToStatus(error);
  }
}

absl::StatusOr<std::vector<int32_t>> ChatTemplate::Encode(const Conversation& conversation) const {
  ASSIGN_OR_RETURN(const MarkedText prompt, Render(conversation));
  return parts_->tokenizer.Encode(prompt, /*add_special_tokens=*/false);
}

const std::string& ChatTemplate::source() const { return parts_->source; }

}  // namespace turnout

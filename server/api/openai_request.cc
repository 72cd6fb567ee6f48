#include "server/api/openai_request.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "server/api/json_fields.h"
#include "server/cluster/inference.h"

namespace turnout {
namespace {

constexpr int kDefaultCompletionTokens = 16;

// Fields of OpenAI's API, and of servers that extend it, which would change the answer. Other unknown fields
// are ignored.
constexpr auto kUnsupportedFields = std::to_array<std::string_view>(
    {"allowed_token_ids", "audio", "bad_words", "chat_template", "functions", "grammar", "guided_choice",
     "guided_grammar", "guided_json", "guided_regex", "include_stop_str_in_output", "json_schema",
     "prompt_embeds", "prompt_logprobs", "structured_outputs", "suffix", "truncate_prompt_tokens",
     "use_beam_search"});

template <typename Request, typename Reader>
absl::StatusOr<Request> Parse(std::string_view text, Reader read) {
  ASSIGN_OR_RETURN(const Json document, ParseJsonBody(text));
  absl::Status error;
  Request request;
  read(JsonField(document, error), request);
  RETURN_IF_ERROR(error);
  return request;
}

void ReadTokens(const JsonField& field, google::protobuf::RepeatedField<int32_t>& tokens) {
  const std::vector<int32_t> ids = field.Ints();
  tokens.Assign(ids.begin(), ids.end());
}

void RefuseUnsupported(const JsonField& body) {
  for (const std::string_view name : kUnsupportedFields) {
    if (const JsonField field = body[name]; field.is_set()) field.Fail("is not supported");
  }
  if (const JsonField search = body["web_search_options"]; search.present()) search.Fail("is not supported");
  if (body["best_of"].Int().value_or(1) > std::max(body["n"].Int().value_or(1), 1)) {
    body["best_of"].Fail("above n is not supported");
  }
  if (body["response_format"]["type"].String().value_or("text") != "text") {
    body["response_format"].Fail("is supported only with the type \"text\"");
  }
  body["modalities"].ForEach([&](const JsonField& modality) {
    if (modality.String() != "text") body["modalities"].Fail("other than \"text\" are not supported");
  });
}

// Tools may be shown to the model, but its calls would come back as text, which no client expects.
void RefuseToolCalls(const JsonField& body) {
  const JsonField choice = body["tool_choice"];
  if (choice.is_string() && choice.String() == "none") return;
  if (body["tools"].is_set()) body["tools"].Fail("are supported only with tool_choice \"none\"");
  if (choice.present() && !(choice.is_string() && choice.String() == "auto")) {
    choice.Fail("cannot require a call: tool calls are not supported");
  }
}

void ReadSampling(const JsonField& body, v1::Sampling& sampling) {
  if (const auto value = body["temperature"].Float()) sampling.set_temperature(*value);
  if (const auto value = body["top_k"].Int()) sampling.set_top_k(*value);
  if (const auto value = body["top_p"].Float()) sampling.set_top_p(*value);
  if (const auto value = body["min_p"].Float()) sampling.set_min_p(*value);
  if (const auto value = body["repetition_penalty"].Float()) sampling.set_repetition_penalty(*value);
  if (const auto value = body["presence_penalty"].Float()) sampling.set_presence_penalty(*value);
  if (const auto value = body["frequency_penalty"].Float()) sampling.set_frequency_penalty(*value);
  if (const auto value = body["seed"].Int64()) sampling.set_seed(*value);
  const JsonField biases = body["logit_bias"];
  if (biases.Object() == nullptr) return;
  for (const auto& entry : *biases.Object()) {
    int32_t token = 0;
    if (!absl::SimpleAtoi(std::string_view(entry.key()), &token) || !entry.value().is_number()) {
      return biases.Fail("must map token ids to numbers");
    }
    (*sampling.mutable_logit_bias())[token] = *biases[entry.key()].Float();
  }
}

// The fields that chat and completions share.
void ReadSettings(const JsonField& body, OpenAiRequest& request) {
  RefuseUnsupported(body);
  v1::GenerateRequest& generate = request.generate;
  generate.set_model(body["model"].String().value_or(""));
  if (const auto n = body["n"].Int()) generate.set_n(*n);
  ReadSampling(body, *generate.mutable_sampling());

  request.form.max_completion_tokens = body["max_completion_tokens"].present();
  if (const auto limit =
          body[request.form.max_completion_tokens ? "max_completion_tokens" : "max_tokens"].Int()) {
    generate.set_max_tokens(*limit);
  }
  generate.set_min_tokens(body["min_tokens"].Int().value_or(0));
  const auto add_stop = [&](const JsonField& stop) { generate.add_stop(stop.String().value_or("")); };
  if (const JsonField stop = body["stop"]; stop.is_string()) {
    add_stop(stop);
  } else {
    stop.ForEach(add_stop);
  }
  ReadTokens(body["stop_token_ids"], *generate.mutable_stop_token_ids());
  generate.set_ignore_eos(body["ignore_eos"].Bool().value_or(false));
  if (const auto skip = body["skip_special_tokens"].Bool()) generate.set_skip_special_tokens(*skip);
  generate.set_cache_salt(body["cache_salt"].String().value_or(""));

  request.form.stream = body["stream"].Bool().value_or(false);
  request.form.include_usage = body["stream_options"]["include_usage"].Bool().value_or(false);
  request.form.token_ids = body["return_token_ids"].Bool().value_or(false);
}

std::string ReadContent(const JsonField& content) {
  if (!content.is_array()) return std::string(content.String().value_or(""));
  std::string text;
  std::string_view separator;
  content.ForEach([&](const JsonField& part) {
    const std::string_view type = part.is_string() ? "" : part["type"].String().value_or("text");
    if (!part.is_string() && type != "text" && type != "refusal") {
      return part["type"].Fail("must be \"text\": images, audio and files are not supported");
    }
    const JsonField part_text = part.is_string() ? part : part[type];
    part_text.Require();
    absl::StrAppend(&text, std::exchange(separator, "\n"), part_text.String().value_or(""));
  });
  return text;
}

void ReadToolCall(const JsonField& field, v1::ToolCall& call) {
  const JsonField function = field["function"];
  function["name"].Require();
  call.set_id(field["id"].String().value_or(""));
  call.set_name(function["name"].String().value_or(""));
  if (const JsonField arguments = function["arguments"]; arguments.is_string()) {
    call.set_arguments_json(*arguments.String());
  } else if (arguments.Object() != nullptr) {
    call.set_arguments_json(JsonText(arguments.json()));
  }
}

void ReadMessage(const JsonField& field, v1::Message& message) {
  field["role"].Require();
  message.set_role(field["role"].String().value_or(""));
  if (message.role() != "assistant") field["content"].Require();
  message.set_content(ReadContent(field["content"]));
  message.set_name(field["name"].String().value_or(""));
  message.set_tool_call_id(field["tool_call_id"].String().value_or(""));
  const JsonField reasoning = field[field["reasoning_content"].present() ? "reasoning_content" : "reasoning"];
  message.set_reasoning_content(reasoning.String().value_or(""));
  if (field["function_call"].is_set()) field["function_call"].Fail("is not supported: use tool_calls");
  field["tool_calls"].ForEach([&](const JsonField& call) { ReadToolCall(call, *message.add_tool_calls()); });
}

void ReadChat(const JsonField& body, v1::Chat& chat) {
  body["messages"].Require();
  body["messages"].ForEach([&](const JsonField& message) { ReadMessage(message, *chat.add_messages()); });
  const JsonField tools = body["tools"];
  tools.ForEach([](const JsonField& tool) { tool.Object(); });
  if (tools.is_set()) chat.set_tools_json(JsonText(tools.json()));

  boost::json::object variables;
  if (const boost::json::object* given = body["chat_template_kwargs"].Object()) variables = *given;
  for (const std::string_view name : {"reasoning_effort", "documents"}) {
    if (const JsonField field = body[name]; field.present()) variables.emplace(name, field.json());
  }
  if (!variables.empty()) chat.set_template_kwargs_json(JsonText(Json(std::move(variables))));

  if (const auto add = body["add_generation_prompt"].Bool()) chat.set_add_generation_prompt(*add);
  chat.set_continue_final_message(body["continue_final_message"].Bool().value_or(false));
  chat.set_parse_special_tokens(body["parse_special_tokens"].Bool().value_or(false));
}

void ReadPrompt(const JsonField& body, const JsonField& field, v1::Prompt& prompt) {
  field.Require();
  if (field.is_string()) {
    prompt.set_text(*field.String());
  } else if (field.is_array()) {
    ReadTokens(field, *prompt.mutable_token_ids()->mutable_ids());
  } else {
    field.Fail("must be a string or a list of token ids");
  }
  if (const auto add = body["add_special_tokens"].Bool()) prompt.set_add_special_tokens(*add);
}

void ReadChatRequest(const JsonField& body, OpenAiRequest& request) {
  request.form.chat = true;
  ReadChat(body, *request.generate.add_prompts()->mutable_chat());
  ReadSettings(body, request);
  RefuseToolCalls(body);
  if (body["echo"].is_set()) body["echo"].Fail("is supported only for completions");
  request.form.logprobs = body["logprobs"].Bool().value_or(false);
  const int top = body["top_logprobs"].Int().value_or(0);
  if (request.form.logprobs) {
    request.generate.set_logprobs(top);
  } else if (top != 0) {
    body["top_logprobs"].Fail("needs logprobs to be true");
  }
}

void ReadCompletionRequest(const JsonField& body, OpenAiRequest& request) {
  v1::GenerateRequest& generate = request.generate;
  const auto add_prompt = [&](const JsonField& field) { ReadPrompt(body, field, *generate.add_prompts()); };
  const JsonField prompt = body["prompt"];
  if (prompt.is_array() && prompt.is_set() && !prompt.json().get_array().front().is_number()) {
    prompt.ForEach(add_prompt);
  } else {
    add_prompt(prompt);
  }
  ReadSettings(body, request);
  if (!generate.has_max_tokens()) {
    generate.set_max_tokens(std::max(kDefaultCompletionTokens, generate.min_tokens()));
    generate.set_fit_max_tokens(true);
  }
  generate.set_echo(body["echo"].Bool().value_or(false));
  if (const JsonField logprobs = body["logprobs"]; logprobs.present() && logprobs.json() != Json(false)) {
    generate.set_logprobs(logprobs.Int().value_or(0));
    request.form.logprobs = true;
  }
}

}  // namespace

absl::StatusOr<OpenAiRequest> ParseChatRequest(std::string_view body) {
  return Parse<OpenAiRequest>(body, ReadChatRequest);
}

absl::StatusOr<OpenAiRequest> ParseCompletionRequest(std::string_view body) {
  return Parse<OpenAiRequest>(body, ReadCompletionRequest);
}

absl::StatusOr<v1::TokenizeRequest> ParseTokenizeRequest(std::string_view body) {
  return Parse<v1::TokenizeRequest>(body, [](const JsonField& fields, v1::TokenizeRequest& request) {
    request.set_model(fields["model"].String().value_or(""));
    if (fields["messages"].present()) {
      ReadChat(fields, *request.mutable_prompt()->mutable_chat());
    } else {
      ReadPrompt(fields, fields["prompt"], *request.mutable_prompt());
    }
  });
}

absl::StatusOr<v1::DetokenizeRequest> ParseDetokenizeRequest(std::string_view body) {
  return Parse<v1::DetokenizeRequest>(body, [](const JsonField& fields, v1::DetokenizeRequest& request) {
    request.set_model(fields["model"].String().value_or(""));
    fields["tokens"].Require();
    ReadTokens(fields["tokens"], *request.mutable_token_ids());
  });
}

absl::Status WithClientFieldNames(absl::Status error, const ReplyForm& form) {
  std::string_view problem = error.message();
  if (form.chat && absl::ConsumePrefix(&problem, "'logprobs' ")) return FieldError("top_logprobs", problem);
  if (form.chat && absl::ConsumePrefix(&problem, "'prompt' ")) return FieldError("messages", problem);
  if (form.max_completion_tokens && absl::ConsumePrefix(&problem, "'max_tokens' ")) {
    return FieldError("max_completion_tokens", problem);
  }
  return error;
}

}  // namespace turnout

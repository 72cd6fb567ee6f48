#include "server/cluster/request_rules.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "model/text/utf8.h"
#include "server/cluster/inference.h"

namespace turnout {
namespace {

constexpr int kMaxChoices = 128;
// Each choice holds its own copy of these.
constexpr int kMaxBiasedTokens = 65536;
constexpr int kMaxStopStrings = 256;
constexpr size_t kMaxStopBytes = 16384;
constexpr int kMaxStopTokens = 1024;
constexpr size_t kMaxSaltBytes = 1024;
constexpr int kMaxInt = std::numeric_limits<int32_t>::max();

template <typename T>
absl::Status CheckRange(std::string_view field, T value, std::type_identity_t<T> low,
                        std::type_identity_t<T> high) {
  if (value >= low && value <= high) return absl::OkStatus();  // False for NaN.
  return FieldError(field, absl::StrCat("must be from ", low, " to ", high, ", not ", value));
}

std::string MessagesJson(const v1::Chat& chat) {
  using Json = nlohmann::ordered_json;
  Json messages = Json::array();
  for (const v1::Message& message : chat.messages()) {
    Json& json = messages.emplace_back(Json::object());
    json["role"] = message.role();
    json["content"] = message.content();
    if (!message.name().empty()) json["name"] = message.name();
    if (!message.tool_call_id().empty()) json["tool_call_id"] = message.tool_call_id();
    if (!message.reasoning_content().empty()) json["reasoning_content"] = message.reasoning_content();
    for (const v1::ToolCall& call : message.tool_calls()) {
      const Json function = {{"name", call.name()},
                             {"arguments", call.arguments_json().empty() ? "{}" : call.arguments_json()}};
      json["tool_calls"].push_back({{"id", call.id()}, {"type", "function"}, {"function", function}});
    }
  }
  return messages.dump(-1, ' ', false, Json::error_handler_t::replace);
}

absl::StatusOr<MarkedText> RenderChat(const ChatTemplate& chat_template, const v1::Chat& chat) {
  if (chat.messages().empty()) return FieldError("messages", "must not be empty");
  for (const v1::Message& message : chat.messages()) {
    if (message.role().empty()) return FieldError("messages", "must each have a role");
  }
  return chat_template.Render(
      {.messages_json = MessagesJson(chat),
       .tools_json = chat.tools_json(),
       .kwargs_json = chat.template_kwargs_json(),
       .add_generation_prompt = !chat.has_add_generation_prompt() || chat.add_generation_prompt(),
       .continue_final_message = chat.continue_final_message(),
       .parse_control_tokens = chat.parse_special_tokens()});
}

absl::Status CheckStopStrings(const v1::GenerateRequest& request) {
  size_t bytes = 0;
  for (const std::string& stop : request.stop()) bytes += stop.size();
  if (request.stop_size() > kMaxStopStrings || bytes > kMaxStopBytes) {
    return FieldError("stop", absl::StrCat("may hold up to ", kMaxStopStrings, " strings, of ", kMaxStopBytes,
                                           " bytes in all"));
  }
  return absl::OkStatus();
}

// `needs` says how many tokens the request takes.
absl::Status ContextOverflow(int context_tokens, std::string_view needs) {
  return absl::InvalidArgumentError(absl::StrCat(kContextOverflow, " ", context_tokens,
                                                 " tokens. However, the request needs ", needs,
                                                 ". Shorten the prompt or lower max_tokens"));
}

// Tokenizing all of a huge text takes seconds, when its start may be enough to show that it cannot fit.
absl::Status RefuseHopelessText(const Tokenizer& tokenizer, const MarkedText& text, int context_tokens) {
  const size_t start_bytes = std::max<size_t>(size_t{16} * context_tokens, 1 << 20);
  if (text.size() < 2 * start_bytes) return absl::OkStatus();
  const size_t end = start_bytes - UnfinishedUtf8Bytes(std::string_view(text.str()).substr(0, start_bytes));
  ASSIGN_OR_RETURN(const std::vector<int32_t> tokens, tokenizer.Encode(text.Slice(0, end), false));
  // The margin covers tokens that would have merged across the cut.
  if (std::ssize(tokens) <= int64_t{2} * context_tokens) return absl::OkStatus();
  return ContextOverflow(context_tokens, absl::StrCat(tokens.size(), " for the first ", end,
                                                      " of the prompt's ", text.size(), " bytes alone"));
}

v1::Sampling DefaultSampling(const GenerationConfig& config) {
  v1::Sampling sampling;
  sampling.set_temperature(config.temperature.value_or(1));
  sampling.set_top_k(config.top_k.value_or(0));
  sampling.set_top_p(config.top_p.value_or(1));
  sampling.set_min_p(config.min_p.value_or(0));
  sampling.set_repetition_penalty(config.repetition_penalty.value_or(1));
  return sampling;
}

}  // namespace

RequestRules::RequestRules(const ServedModel& model, const TokenLimits& limits)
    : model_(model), limits_(limits) {
  const auto named_token = [&](const char* role) {
    const auto found = model.tokenizer.named_tokens().find(role);
    return found == model.tokenizer.named_tokens().end() ? "" : found->second;
  };
  description_.set_name(model.name);
  description_.set_created(absl::ToUnixSeconds(absl::Now()));
  description_.set_max_model_len(limits.context_tokens);
  description_.set_vocab_size(limits.vocab_tokens);
  for (const int32_t token : model.generation.eos_tokens) {
    // Some checkpoints name an id that the model cannot produce.
    if (token >= 0 && token < limits.vocab_tokens) description_.add_eos_token_ids(token);
  }
  description_.set_bos_token(named_token("bos_token"));
  description_.set_eos_token(named_token("eos_token"));
  description_.set_pad_token(named_token("pad_token"));
  description_.set_chat_template(model.chat_template.source());
  *description_.mutable_default_sampling() = DefaultSampling(model.generation);
}

absl::Status RequestRules::CheckModelName(std::string_view name) const {
  if (name.empty() || name == model_.name) return absl::OkStatus();
  return absl::NotFoundError(absl::StrCat("The model `", ToValidUtf8(name.substr(0, 256)),
                                          "` does not exist. This server has `", model_.name, "`"));
}

absl::Status RequestRules::CheckTokens(std::string_view field, std::span<const int32_t> tokens) const {
  for (const int32_t token : tokens) {
    if (token < 0 || token >= limits_.vocab_tokens) {
      return FieldError(field, absl::StrCat("has the token id ", token, ", but ids run from 0 to ",
                                            limits_.vocab_tokens - 1));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int32_t>> RequestRules::Encode(const v1::Prompt& prompt, Length length) const {
  std::vector<int32_t> tokens;
  if (prompt.has_text() || prompt.has_chat()) {
    ASSIGN_OR_RETURN(const MarkedText text, prompt.has_text()
                                                ? MarkedText(prompt.text())
                                                : RenderChat(model_.chat_template, prompt.chat()));
    if (length == Length::kMustFit) {
      RETURN_IF_ERROR(RefuseHopelessText(model_.tokenizer, text, limits_.context_tokens));
    }
    // A chat's BOS comes from its template.
    const bool add_special_tokens =
        prompt.has_text() && (!prompt.has_add_special_tokens() || prompt.add_special_tokens());
    ASSIGN_OR_RETURN(tokens, model_.tokenizer.Encode(text, add_special_tokens));
  } else if (prompt.has_token_ids()) {
    tokens.assign(prompt.token_ids().ids().begin(), prompt.token_ids().ids().end());
  } else {
    return FieldError("prompt", "must have text, token ids or messages");
  }
  RETURN_IF_ERROR(CheckTokens("prompt", tokens));
  return tokens;
}

absl::StatusOr<std::string> RequestRules::Decode(const v1::DetokenizeRequest& request) const {
  const std::span<const int32_t> tokens(request.token_ids().data(), request.token_ids_size());
  RETURN_IF_ERROR(CheckTokens("tokens", tokens));
  return model_.tokenizer.Decode(tokens, /*skip_special_tokens=*/false);
}

absl::StatusOr<SamplingSettings> RequestRules::LowerSampling(const v1::Sampling& given) const {
  // A checkpoint's own default may be higher.
  RETURN_IF_ERROR(CheckRange("temperature", given.temperature(), 0, 2));
  v1::Sampling sampling = description_.default_sampling();
  sampling.MergeFrom(given);
  RETURN_IF_ERROR(CheckRange("top_k", sampling.top_k(), -1, kMaxInt));
  RETURN_IF_ERROR(CheckRange("top_p", sampling.top_p(), 0, 1));
  RETURN_IF_ERROR(CheckRange("min_p", sampling.min_p(), 0, 1));
  // Far outside this range, the scores that it scales would overflow.
  RETURN_IF_ERROR(CheckRange("repetition_penalty", sampling.repetition_penalty(), 0.01F, 100));
  RETURN_IF_ERROR(CheckRange("presence_penalty", sampling.presence_penalty(), -2, 2));
  RETURN_IF_ERROR(CheckRange("frequency_penalty", sampling.frequency_penalty(), -2, 2));
  SamplingSettings settings{.temperature = sampling.temperature(),
                            .top_k = std::max(sampling.top_k(), 0),
                            .top_p = sampling.top_p(),
                            .min_p = sampling.min_p(),
                            .repetition_penalty = sampling.repetition_penalty(),
                            .presence_penalty = sampling.presence_penalty(),
                            .frequency_penalty = sampling.frequency_penalty(),
                            .seed = static_cast<uint64_t>(sampling.seed())};
  if (settings.top_p == 0) {  // Only the likeliest token is left.
    settings.top_p = 1;
    settings.temperature = 0;
  }
  if (sampling.logit_bias_size() > kMaxBiasedTokens) {
    return FieldError("logit_bias", absl::StrCat("may hold up to ", kMaxBiasedTokens, " ids"));
  }
  for (const auto& [token, bias] : sampling.logit_bias()) {
    RETURN_IF_ERROR(CheckTokens("logit_bias", {&token, 1}));
    RETURN_IF_ERROR(CheckRange("logit_bias", bias, -100, 100));
    settings.logit_bias.emplace_back(token, bias);
  }
  std::ranges::sort(settings.logit_bias);
  return settings;
}

absl::StatusOr<TokenRequest> RequestRules::LowerSettings(const v1::GenerateRequest& request) const {
  RETURN_IF_ERROR(CheckRange("max_tokens", request.max_tokens(), 0, kMaxInt));
  RETURN_IF_ERROR(CheckRange("min_tokens", request.min_tokens(), 0,
                             request.has_max_tokens() ? request.max_tokens() : kMaxInt));
  RETURN_IF_ERROR(CheckRange("logprobs", request.logprobs(), 0, kMaxTopLogprobs));
  RETURN_IF_ERROR(CheckStopStrings(request));
  if (request.stop_token_ids_size() > kMaxStopTokens) {
    return FieldError("stop_token_ids", absl::StrCat("may hold up to ", kMaxStopTokens, " ids"));
  }
  if (request.cache_salt().size() > kMaxSaltBytes) {
    return FieldError("cache_salt", absl::StrCat("may be up to ", kMaxSaltBytes, " bytes long"));
  }
  TokenRequest settings{.min_tokens = request.min_tokens(),
                        .stop_tokens = {request.stop_token_ids().begin(), request.stop_token_ids().end()},
                        .top_logprobs = request.logprobs(),
                        .prompt_logprobs = request.echo() && request.has_logprobs()};
  RETURN_IF_ERROR(CheckTokens("stop_token_ids", settings.stop_tokens));
  if (!request.ignore_eos()) {
    const auto& eos = description_.eos_token_ids();
    settings.stop_tokens.insert(settings.stop_tokens.end(), eos.begin(), eos.end());
  }
  ASSIGN_OR_RETURN(settings.sampling, LowerSampling(request.sampling()));
  return settings;
}

absl::StatusOr<int> RequestRules::OutputLimit(const v1::GenerateRequest& request,
                                              int64_t prompt_tokens) const {
  const int64_t room = limits_.context_tokens - prompt_tokens;
  const int64_t most = request.has_max_tokens() ? request.max_tokens() : kMaxInt;
  const bool flexible = !request.has_max_tokens() || request.fit_max_tokens();
  const int64_t least = flexible ? std::min<int64_t>(most, std::max(request.min_tokens(), 1)) : most;
  if (least <= room) return std::min(most, room);
  return ContextOverflow(limits_.context_tokens,
                         absl::StrCat(prompt_tokens + least, ": ", prompt_tokens, " in the prompt and ",
                                      least, " for the reply"));
}

absl::StatusOr<std::vector<TokenRequest>> RequestRules::Lower(const v1::GenerateRequest& request) const {
  const int n = request.has_n() ? request.n() : 1;
  RETURN_IF_ERROR(CheckRange("n", n, 1, kMaxChoices));
  if (request.prompts().empty()) return FieldError("prompt", "is required");
  // Such a request would find the queue full however long it waited.
  if (const int64_t choices = int64_t{n} * request.prompts_size(); choices > limits_.max_requests) {
    return FieldError("n", absl::StrCat("times the number of prompts is ", choices, ", but the limit is ",
                                        limits_.max_requests));
  }
  ASSIGN_OR_RETURN(TokenRequest choice, LowerSettings(request));

  std::vector<TokenRequest> choices;
  for (const v1::Prompt& prompt : request.prompts()) {
    ASSIGN_OR_RETURN(choice.prompt, Encode(prompt, Length::kMustFit));
    if (choice.prompt.empty()) return FieldError("prompt", "must not be empty");
    ASSIGN_OR_RETURN(choice.max_tokens, OutputLimit(request, choice.prompt.size()));
    if (!request.sampling().has_seed()) choice.sampling.seed = absl::Uniform<uint64_t>(absl::BitGen());
    for (int sample = 0; sample < n; ++sample) {
      choice.sampling.choice = sample;
      choices.push_back(choice);
    }
  }
  return choices;
}

}  // namespace turnout

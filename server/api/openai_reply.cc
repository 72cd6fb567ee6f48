#include "server/api/openai_reply.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <utility>

#include "absl/random/random.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "model/text/utf8.h"
#include "server/api/json_fields.h"

// Replies are joined from text, with no document in between, because this runs for every streamed token.
namespace turnout {
namespace {

std::string Quote(std::string_view text) { return JsonText(Json(ToValidUtf8(text))); }

std::string QuoteOrNull(std::string_view text) { return text.empty() ? "null" : Quote(text); }

// `format` gives each item's JSON.
template <typename Range, typename Format>
std::string List(const Range& items, Format format) {
  const auto append = [&](std::string* out, const auto& item) { absl::StrAppend(out, format(item)); };
  return absl::StrCat("[", absl::StrJoin(items, ",", append), "]");
}

std::string Logprob(const v1::Token& token) {
  if (!token.has_logprob()) return "null";
  if (!std::isfinite(token.logprob())) return "-9999.0";
  // Every digit of the value as a double, so that it reads back as exactly what gRPC delivers.
  std::array<char, 32> digits;
  std::string text(digits.data(), std::to_chars(digits.begin(), digits.end(), double{token.logprob()}).ptr);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

std::string ChatTokenFields(const v1::Token& token) {
  const auto byte = [](unsigned char value) { return int{value}; };
  return absl::StrCat(R"("token":)", Quote(token.piece()), R"(,"logprob":)", Logprob(token), R"(,"bytes":)",
                      List(token.piece(), byte));
}

std::string ChatLogprobs(const v1::Choice& choice) {
  const auto likely = [](const v1::Token& token) { return absl::StrCat("{", ChatTokenFields(token), "}"); };
  const auto position = [&](const v1::TokenLogprobs& entry) {
    return absl::StrCat("{", ChatTokenFields(entry.token()), R"(,"top_logprobs":)", List(entry.top(), likely),
                        "}");
  };
  return absl::StrCat(R"({"content":)", List(choice.logprobs(), position), R"(,"refusal":null})");
}

// Completions have no `bytes`, so part of a character is spelt out, as OpenAI does.
std::string CompletionToken(const v1::Token& token) {
  if (IsValidUtf8(token.piece())) return Quote(token.piece());
  std::string spelling = "bytes:";
  for (const unsigned char byte : token.piece()) absl::StrAppendFormat(&spelling, "\\x%02x", byte);
  return Quote(spelling);
}

std::string CompletionTopLogprobs(const v1::TokenLogprobs& entry) {
  if (!entry.token().has_logprob()) return "null";
  // Of tokens that print alike, the likeliest comes first and is kept.
  std::vector<std::string_view> seen;
  std::string members;
  const auto add = [&](const v1::Token& token) {
    if (std::ranges::find(seen, token.piece()) != seen.end()) return;
    absl::StrAppend(&members, seen.empty() ? "" : ",", CompletionToken(token), ":", Logprob(token));
    seen.emplace_back(token.piece());
  };
  std::ranges::for_each(entry.top(), add);
  add(entry.token());
  return absl::StrCat("{", members, "}");
}

std::string CompletionLogprobs(const v1::Choice& choice) {
  using Entry = v1::TokenLogprobs;
  const auto& entries = choice.logprobs();
  return absl::StrCat(
      R"({"tokens":)", List(entries, [](const Entry& entry) { return CompletionToken(entry.token()); }),
      R"(,"token_logprobs":)", List(entries, [](const Entry& entry) { return Logprob(entry.token()); }),
      R"(,"top_logprobs":)", List(entries, CompletionTopLogprobs), R"(,"text_offset":)",
      List(entries, [](const Entry& entry) { return entry.text_offset(); }), "}");
}

std::string_view FinishReasonJson(v1::FinishReason reason) {
  if (reason == v1::FINISH_REASON_UNSPECIFIED) return "null";
  return reason == v1::FINISH_REASON_LENGTH ? R"("length")" : R"("stop")";
}

// Ends an object that `head_` began.
std::string UsageTail(const v1::Usage& usage) {
  return absl::StrFormat(R"(],"usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d,)"
                         R"("prompt_tokens_details":{"cached_tokens":%d}}})",
                         usage.prompt_tokens(), usage.completion_tokens(),
                         usage.prompt_tokens() + usage.completion_tokens(), usage.cached_tokens());
}

struct ErrorKind {
  int http_status;
  std::string_view type;
  std::string_view code;
};

constexpr std::string_view kInvalidRequest = "invalid_request_error";

ErrorKind Classify(const absl::Status& error) {
  switch (error.code()) {
    case absl::StatusCode::kInvalidArgument:
      return {400, kInvalidRequest,
              absl::StartsWith(error.message(), kContextOverflow) ? "context_length_exceeded" : ""};
    case absl::StatusCode::kUnauthenticated:
      return {401, "authentication_error", "invalid_api_key"};
    case absl::StatusCode::kNotFound:
      return {404, kInvalidRequest, "model_not_found"};
    case absl::StatusCode::kResourceExhausted:
      return {429, "rate_limit_error", "rate_limit_exceeded"};
    case absl::StatusCode::kUnavailable:
      return {503, "server_error", ""};
    case absl::StatusCode::kDeadlineExceeded:
      return {504, "server_error", ""};
    default:
      return {500, "server_error", ""};
  }
}

std::string ErrorObject(std::string_view message, const ErrorKind& kind) {
  const std::string_view field =
      message.starts_with('\'') ? message.substr(1, message.find('\'', 1) - 1) : "";
  return absl::StrCat(R"({"error":{"message":)", Quote(message), R"(,"type":)", Quote(kind.type),
                      R"(,"param":)", QuoteOrNull(field), R"(,"code":)", QuoteOrNull(kind.code), "}}");
}

}  // namespace

CompletionWriter::CompletionWriter(const ReplyForm& form, std::string_view model)
    : form_(form), chunk_tail_(form.include_usage ? "],\"usage\":null}\n\n" : "]}\n\n") {
  const std::string_view chat_object = form.stream ? "chat.completion.chunk" : "chat.completion";
  head_ = absl::StrFormat(R"(%s{"id":"%s-%s","object":"%s","created":%d,"model":%s,"choices":[)",
                          form.stream ? "data: " : "", form.chat ? "chatcmpl" : "cmpl", RandomId(),
                          form.chat ? chat_object : "text_completion", absl::ToUnixSeconds(absl::Now()),
                          Quote(model));
}

void CompletionWriter::AppendChoice(const v1::Choice& choice, std::string& out) const {
  absl::StrAppend(&out, R"({"index":)", choice.index());
  if (form_.chat) {
    absl::StrAppend(&out,
                    form_.stream ? R"(,"delta":{)" : R"(,"message":{"role":"assistant","refusal":null,)",
                    R"("content":)", Quote(choice.text()));
    if (!choice.reasoning().empty())
      absl::StrAppend(&out, R"(,"reasoning_content":)", Quote(choice.reasoning()));
    out += '}';
  } else {
    absl::StrAppend(&out, R"(,"text":)", Quote(choice.text()));
  }
  if (form_.token_ids) absl::StrAppend(&out, R"(,"token_ids":)", List(choice.token_ids(), std::identity()));
  const auto logprobs = form_.chat ? ChatLogprobs : CompletionLogprobs;
  absl::StrAppend(&out, R"(,"logprobs":)", form_.logprobs ? logprobs(choice) : "null", R"(,"finish_reason":)",
                  FinishReasonJson(choice.finish_reason()), "}");
}

std::string CompletionWriter::Whole(const v1::GenerateResponse& response) const {
  std::string out = head_;
  std::string_view separator;
  for (const v1::Choice& choice : response.choices()) {
    out += std::exchange(separator, ",");
    AppendChoice(choice, out);
  }
  out += UsageTail(response.usage());
  return out;
}

// The role waits for the choice's first token, because benchmarks time the first chunk.
void CompletionWriter::AppendRoleOnce(int index, std::string& out) {
  if (static_cast<size_t>(index) >= role_sent_.size()) role_sent_.resize(index + 1);
  if (role_sent_[index]) return;
  role_sent_[index] = true;
  absl::StrAppend(&out, head_, R"({"index":)", index,
                  R"(,"delta":{"role":"assistant","content":""},"logprobs":null,"finish_reason":null})",
                  chunk_tail_);
}

std::string CompletionWriter::Events(const Generation::Update& update) {
  std::string out;
  for (const v1::GenerateResponse& response : update.responses) {
    for (const v1::Choice& choice : response.choices()) {
      if (form_.chat) AppendRoleOnce(choice.index(), out);
      out += head_;
      AppendChoice(choice, out);
      out += chunk_tail_;
    }
    if (response.has_usage() && form_.include_usage) {
      absl::StrAppend(&out, head_, UsageTail(response.usage()), "\n\n");
    }
  }
  if (update.last)
    absl::StrAppend(&out, "data: ", update.status.ok() ? "[DONE]" : ErrorJson(update.status), "\n\n");
  return out;
}

int HttpStatusOf(const absl::Status& error) { return Classify(error).http_status; }

std::string ErrorJson(const absl::Status& error) { return ErrorObject(error.message(), Classify(error)); }

std::string RefusalJson(std::string_view message) { return ErrorObject(message, {400, kInvalidRequest, ""}); }

std::string ModelJson(const v1::Model& model) {
  return absl::StrFormat(R"({"id":%s,"object":"model","created":%d,"owned_by":"turnout","max_model_len":%d})",
                         Quote(model.name()), model.created(), model.max_model_len());
}

std::string ModelListJson(const v1::Model& model) {
  return absl::StrCat(R"({"object":"list","data":[)", ModelJson(model), "]}");
}

std::string TokenizerInfoJson(const v1::Model& model) {
  return absl::StrFormat(
      R"({"bos_token":%s,"eos_token":%s,"pad_token":%s,"chat_template":%s,"vocab_size":%d})",
      QuoteOrNull(model.bos_token()), QuoteOrNull(model.eos_token()), QuoteOrNull(model.pad_token()),
      QuoteOrNull(model.chat_template()), model.vocab_size());
}

std::string TokensJson(const v1::TokenizeResponse& response) {
  return absl::StrFormat(R"({"count":%d,"max_model_len":%d,"tokens":%s})", response.token_ids_size(),
                         response.max_model_len(), List(response.token_ids(), std::identity()));
}

std::string DetokenizedJson(const v1::DetokenizeResponse& response) {
  return absl::StrCat(R"({"prompt":)", Quote(response.text()), "}");
}

std::string ClusterJson(const v1::Cluster& cluster) {
  const auto describe = [](const v1::Worker& worker) {
    return absl::StrFormat(R"({"id":%s,"role":%s,"state":%s,"pid":%d,"address":%s,"device":%s,"experts":%d})",
                           Quote(worker.id()), Quote(worker.role()), Quote(worker.state()), worker.pid(),
                           QuoteOrNull(worker.address()), Quote(worker.device()), worker.experts());
  };
  return absl::StrCat(R"({"workers":)", List(cluster.workers(), describe), "}");
}

std::string RandomId() {
  absl::BitGen random;
  return absl::StrFormat("%016x%016x", absl::Uniform<uint64_t>(random), absl::Uniform<uint64_t>(random));
}

}  // namespace turnout

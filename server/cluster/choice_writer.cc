#include "server/cluster/choice_writer.h"

#include <iterator>
#include <ranges>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "model/text/utf8.h"

namespace turnout {
namespace {

bool IsBlank(std::string_view text) { return absl::StripAsciiWhitespace(text).empty(); }

void Describe(const Tokenizer& tokenizer, int32_t id, v1::Token& token) {
  token.set_id(id);
  token.set_piece(tokenizer.TokenBytes(id));
}

}  // namespace

ChoiceWriter::ChoiceWriter(const Tokenizer& tokenizer, const v1::GenerateRequest& request,
                           const v1::Prompt& prompt, std::span<const int32_t> tokens, int index)
    : tokenizer_(tokenizer),
      detokenizer_(
          tokenizer,
          {.skip_special_tokens = !request.has_skip_special_tokens() || request.skip_special_tokens(),
           .continues_text = !prompt.has_chat() || prompt.chat().continue_final_message() || request.echo()}),
      stop_matcher_({request.stop().begin(), request.stop().end()}),
      index_(index),
      min_tokens_(request.min_tokens()),
      logprobs_(request.has_logprobs()) {
  if (request.echo()) {
    echo_ = Echo{.tokens = {tokens.begin(), tokens.end()}};
    if (prompt.has_text()) echo_->text = prompt.text();
  } else if (prompt.has_chat()) {
    FindThinkingBlock(tokens);
  }
}

void ChoiceWriter::FindThinkingBlock(std::span<const int32_t> prompt) {
  const std::optional<int32_t> open = tokenizer_.FindToken("<think>");
  const std::optional<int32_t> close = tokenizer_.FindToken("</think>");
  if (!open || !close) return;
  think_open_ = *open;
  think_close_ = *close;
  part_ = Part::kBeforeThinking;
  // Some templates open the block themselves.
  for (const int32_t token : std::views::reverse(prompt)) {
    if (token == think_open_) part_ = Part::kThinking;
    if (!IsBlank(tokenizer_.TokenBytes(token))) break;
  }
}

std::optional<v1::Choice> ChoiceWriter::Add(TokenEvent event) {
  if (echo_) std::ranges::move(event.prompt_logprobs, std::back_inserter(echo_->scores));
  if (!event.token && event.finish == FinishReason::kNone) return std::nullopt;

  v1::Choice piece;
  piece.set_index(index_);
  if (echo_) WriteEcho(piece);
  if (event.token) {
    ++generated_tokens_;
    WriteToken(event.token->chosen.token, &*event.token, piece);
    if (event.finish != FinishReason::kStop) DecodeToken(event.token->chosen.token, piece);
  }
  if (event.finish != FinishReason::kNone && !stop_matcher_.stopped()) {
    WriteText(detokenizer_.Finish(), piece);
    piece.mutable_text()->append(stop_matcher_.Finish());
  }
  if (stop_matcher_.stopped() || event.finish == FinishReason::kStop) {
    piece.set_finish_reason(v1::FINISH_REASON_STOP);
  } else if (event.finish == FinishReason::kLength) {
    piece.set_finish_reason(v1::FINISH_REASON_LENGTH);
  }
  return piece;
}

void ChoiceWriter::WriteEcho(v1::Choice& piece) {
  Detokenizer detokenizer(tokenizer_, {.skip_special_tokens = false});
  std::string decoded;
  for (size_t i = 0; i < echo_->tokens.size(); ++i) {
    const int32_t token = echo_->tokens[i];
    WriteToken(token, i > 0 && i <= echo_->scores.size() ? &echo_->scores[i - 1] : nullptr, piece);
    const bool added_by_tokenizer = i == 0 && echo_->text && tokenizer_.IsSpecial(token) &&
                                    !echo_->text->starts_with(tokenizer_.TokenBytes(token));
    if (added_by_tokenizer) continue;
    const std::string text = detokenizer.Add(token);
    text_chars_ += CountChars(text);
    decoded += text;
  }
  // Tokenizers normalise, so decoding may not give back what the caller wrote.
  piece.set_text(echo_->text ? *std::move(echo_->text) : decoded + detokenizer.Finish());
  text_chars_ = CountChars(piece.text());
  echo_.reset();
}

void ChoiceWriter::WriteToken(int32_t token, const SampleResult* score, v1::Choice& piece) const {
  piece.add_token_ids(token);
  if (!logprobs_) return;
  v1::TokenLogprobs& entry = *piece.add_logprobs();
  entry.set_text_offset(text_chars_);
  Describe(tokenizer_, token, *entry.mutable_token());
  if (score == nullptr) return;
  entry.mutable_token()->set_logprob(score->chosen.logprob);
  for (const TokenLogprob& likely : score->top) {
    v1::Token& top = *entry.add_top();
    Describe(tokenizer_, likely.token, top);
    top.set_logprob(likely.logprob);
  }
}

void ChoiceWriter::DecodeToken(int32_t token, v1::Choice& piece) {
  const bool opens = part_ == Part::kBeforeThinking && token == think_open_;
  const bool closes = part_ == Part::kThinking && token == think_close_;
  if (opens || closes) {
    WriteText(detokenizer_.Finish(), piece);
    part_ = opens ? Part::kThinking : Part::kAnswer;
    skip_line_feeds_ = true;
    return;
  }
  if (part_ == Part::kBeforeThinking && !IsBlank(tokenizer_.TokenBytes(token))) part_ = Part::kAnswer;
  WriteText(detokenizer_.Add(token), piece);
}

void ChoiceWriter::WriteText(std::string text, v1::Choice& piece) {
  if (skip_line_feeds_) {
    text.erase(0, text.find_first_not_of('\n'));
    skip_line_feeds_ = text.empty();
  }
  if (part_ == Part::kThinking) {
    piece.mutable_reasoning()->append(text);
    return;
  }
  text_chars_ += CountChars(text);
  piece.mutable_text()->append(generated_tokens_ > min_tokens_ ? stop_matcher_.Add(text) : text);
}

}  // namespace turnout

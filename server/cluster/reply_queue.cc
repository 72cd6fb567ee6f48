#include "server/cluster/reply_queue.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace turnout {
namespace {

// Close to the memory that a piece takes, and far quicker than asking Protobuf.
int64_t ApproximateBytes(const v1::Choice& piece) {
  constexpr int64_t kTokenBytes = sizeof(v1::Token) + sizeof(std::string) + 2 * sizeof(void*);
  int64_t bytes = piece.text().size() + piece.reasoning().size() + piece.token_ids_size() * sizeof(int32_t);
  for (const v1::TokenLogprobs& entry : piece.logprobs()) bytes += (2 + entry.top_size()) * kTokenBytes;
  return bytes;
}

void Append(v1::Choice& piece, v1::Choice& whole) {
  whole.mutable_text()->append(piece.text());
  whole.mutable_reasoning()->append(piece.reasoning());
  whole.mutable_token_ids()->MergeFrom(piece.token_ids());
  for (v1::TokenLogprobs& entry : *piece.mutable_logprobs()) *whole.add_logprobs() = std::move(entry);
  whole.set_finish_reason(piece.finish_reason());
}

}  // namespace

ReplyQueue::ReplyQueue(int choices, Inference::Delivery delivery, const ReplyLimits& limits)
    : streamed_(delivery == Inference::Delivery::kStreamed), limits_(limits), unfinished_choices_(choices) {
  if (streamed_) return;
  for (int index = 0; index < choices; ++index) last_.add_choices()->set_index(index);
}

bool ReplyQueue::Add(v1::Choice piece, const v1::Usage& usage, absl::Time now) {
  mutex_.lock();
  if (!end_) {
    v1::Usage& total = *last_.mutable_usage();
    total.set_prompt_tokens(total.prompt_tokens() + usage.prompt_tokens());
    total.set_completion_tokens(total.completion_tokens() + usage.completion_tokens());
    total.set_cached_tokens(total.cached_tokens() + usage.cached_tokens());
    if (piece.finish_reason() != v1::FINISH_REASON_UNSPECIFIED) --unfinished_choices_;
    if (absl::Status stored = Store(std::move(piece), now); !stored.ok()) {
      end_ = std::move(stored);
      unread_ = {};
    } else if (unfinished_choices_ == 0) {
      end_ = absl::OkStatus();
      unread_.push_back(std::move(last_));
    }
  }
  const bool failed = end_ && !end_->ok();
  UnlockAndDeliver();
  return !failed;
}

absl::Status ReplyQueue::Store(v1::Choice piece, absl::Time now) {
  unread_bytes_ += ApproximateBytes(piece);
  if (streamed_) {
    if (unread_.empty()) unread_since_ = now;
    if (now - unread_since_ > limits_.stall_timeout) {
      return absl::DeadlineExceededError(absl::StrCat("The client did not read the stream for ",
                                                      absl::FormatDuration(limits_.stall_timeout)));
    }
    unread_bytes_ += 2 * (sizeof(v1::GenerateResponse) + sizeof(v1::Choice));
    *unread_.emplace_back().add_choices() = std::move(piece);
  } else {
    Append(piece, *last_.mutable_choices(piece.index()));
  }
  if (unread_bytes_ <= limits_.max_unread_bytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("The reply passed the limit of ", limits_.max_unread_bytes,
                   " unread bytes. Ask for fewer choices or logprobs, or read it as a stream"));
}

void ReplyQueue::Fail(absl::Status error) {
  mutex_.lock();
  if (!end_) end_ = std::move(error);
  UnlockAndDeliver();
}

void ReplyQueue::Read(Generation::Reader reader) {
  mutex_.lock();
  reader_ = std::move(reader);
  UnlockAndDeliver();
}

void ReplyQueue::UnlockAndDeliver() {
  if (!reader_ || (unread_.empty() && !end_)) {
    mutex_.unlock();
    return;
  }
  const Generation::Reader reader = std::exchange(reader_, nullptr);
  Generation::Update update{.responses = std::exchange(unread_, {}),
                            .last = end_.has_value(),
                            .status = end_.value_or(absl::OkStatus())};
  unread_bytes_ = 0;
  mutex_.unlock();
  reader(std::move(update));
}

}  // namespace turnout

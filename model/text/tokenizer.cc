#include "model/text/tokenizer.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "model/text/added_tokens.h"
#include "model/text/bpe.h"
#include "model/text/detokenizer.h"
#include "model/text/normalizer.h"
#include "model/text/tokenizer_spec.h"
#include "model/text/utf8.h"

namespace turnout {
namespace {

std::string DecodeToken(const DecoderSpec& decoder, std::string token) {
  for (const ReplaceStep& step : decoder.replacements) absl::StrReplaceAll({{step.from, step.to}}, &token);
  if (decoder.byte_level) return ByteLevelBytes(token).value_or(token);
  uint32_t byte = 0;
  if (decoder.byte_fallback && token.size() == 6 && token.starts_with("<0x") && token.ends_with('>') &&
      absl::SimpleHexAtoi(token.substr(3, 2), &byte)) {
    return std::string(1, static_cast<char>(byte));
  }
  return token;
}

// Runs the pre-tokenizer's steps over a stretch of text, depth first, and encodes the words that come out.
class WordEncoder {
 public:
  WordEncoder(const Bpe& bpe, std::vector<int32_t>& ids) : bpe_(bpe), ids_(ids) {}

  // `first` says that the piece starts the whole text.
  absl::Status Encode(std::span<const PreTokenizerStep> steps, std::string_view piece, bool first) {
    if (piece.empty()) return absl::OkStatus();
    if (steps.empty()) {
      bpe_.Encode(piece, scratch_, ids_);
      return absl::OkStatus();
    }
    return std::visit([&](const auto& step) { return Apply(step, steps.subspan(1), piece, first); },
                      steps[0]);
  }

 private:
  absl::Status Apply(const SpaceStep& step, std::span<const PreTokenizerStep> rest, std::string_view piece,
                     bool first) {
    using enum SpaceStep::Prepend;
    std::string spelled = absl::StrReplaceAll(piece, {{" ", step.space}});
    if ((step.prepend == kAlways || (step.prepend == kFirstPiece && first)) &&
        !spelled.starts_with(step.space)) {
      spelled.insert(0, step.space);
    }
    return Encode(rest, spelled, first);
  }

  absl::Status Apply(const SplitStep& step, std::span<const PreTokenizerStep> rest, std::string_view piece,
                     bool first) {
    size_t done = 0;
    const auto cut = [&](size_t end, bool keep) {
      const size_t begin = std::exchange(done, end);
      return keep ? Encode(rest, piece.substr(begin, end - begin), first && begin == 0) : absl::OkStatus();
    };
    RETURN_IF_ERROR(step.regex.ForEachMatch(piece, [&](size_t begin, size_t end) -> absl::Status {
      RETURN_IF_ERROR(cut(begin, step.keep_gaps));
      return cut(end, step.keep_matches);
    }));
    return cut(piece.size(), step.keep_gaps);
  }

  const Bpe& bpe_;
  std::vector<int32_t>& ids_;
  Bpe::Scratch scratch_;
};

}  // namespace

struct Tokenizer::Tables {
  explicit Tables(TokenizerSpec from) : bpe(std::move(from.bpe)), spec(std::move(from)) {
    for (const auto& [token, id] : bpe.vocab()) SetBytes(id, DecodeToken(spec.decoder, token));
    for (AddedToken token : spec.added_tokens) {
      added_ids[token.content] = token.id;
      if (token.special) special_ids.insert(token.id);
      if (token.normalized) token.content = Normalize(spec.normalizer, MarkedText(token.content)).str();
      SetBytes(token.id, DecodeToken(spec.decoder, token.content));
      (token.normalized ? after_normalizing : before_normalizing).Add(token);
    }
  }

  void SetBytes(int32_t id, std::string bytes) {
    if (id >= token_bytes.size()) token_bytes.resize(id + 1);
    token_bytes[id] = std::move(bytes);
  }

  Bpe bpe;
  TokenizerSpec spec;  // Without its `bpe`.
  AddedTokens before_normalizing;
  AddedTokens after_normalizing;
  absl::flat_hash_map<std::string, int32_t> added_ids;
  absl::flat_hash_set<int32_t> special_ids;
  std::vector<std::string> token_bytes;
};

Tokenizer::Tokenizer(std::shared_ptr<const Tables> tables) : tables_(std::move(tables)) {}

absl::StatusOr<Tokenizer> Tokenizer::Load(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(TokenizerSpec spec, ReadTokenizerSpec(folder));
  return Tokenizer(std::make_shared<Tables>(std::move(spec)));
}

Tokenizer Tokenizer::StandIn(int32_t vocab_size) {
  CHECK_GT(vocab_size, 0);
  TokenizerSpec spec;
  spec.bpe.byte_level = true;
  for (int byte = 0; byte < 256; ++byte) spec.bpe.vocab[ByteLevelSpelling(byte)] = byte % vocab_size;
  auto tables = std::make_shared<Tables>(std::move(spec));
  for (int32_t id = 0; id < vocab_size; ++id) {
    const bool prints = id < 0x80 && (absl::ascii_isprint(id) || id == '\n');
    tables->SetBytes(id, prints ? std::string(1, static_cast<char>(id)) : absl::StrCat(" t", id));
  }
  return Tokenizer(std::move(tables));
}

absl::StatusOr<std::vector<int32_t>> Tokenizer::Encode(std::string_view text, bool add_special_tokens) const {
  return Encode(MarkedText(std::string(text)), add_special_tokens);
}

absl::StatusOr<std::vector<int32_t>> Tokenizer::Encode(const MarkedText& text,
                                                       bool add_special_tokens) const {
  if (!IsValidUtf8(text.str())) return absl::InvalidArgumentError("the text is not valid UTF-8");
  const TokenizerSpec& spec = tables_->spec;
  std::vector<int32_t> ids;
  if (add_special_tokens) ids = spec.prefix_ids;
  WordEncoder words(tables_->bpe, ids);
  for (const AddedTokens::Piece& outer : tables_->before_normalizing.Split(text)) {
    if (outer.id) {
      ids.push_back(*outer.id);
      continue;
    }
    const MarkedText normalized = Normalize(spec.normalizer, text.Slice(outer.begin, outer.end));
    for (const AddedTokens::Piece& inner : tables_->after_normalizing.Split(normalized)) {
      if (inner.id) {
        ids.push_back(*inner.id);
        continue;
      }
      const auto piece = std::string_view(normalized.str()).substr(inner.begin, inner.end - inner.begin);
      RETURN_IF_ERROR(words.Encode(spec.pre_tokenizer, piece, outer.begin == 0 && inner.begin == 0));
    }
  }
  if (add_special_tokens) ids.insert(ids.end(), spec.suffix_ids.begin(), spec.suffix_ids.end());
  return ids;
}

std::string Tokenizer::Decode(std::span<const int32_t> ids, bool skip_special_tokens) const {
  Detokenizer detokenizer(*this, {.skip_special_tokens = skip_special_tokens});
  std::string text;
  for (const int32_t id : ids) text += detokenizer.Add(id);
  return text + detokenizer.Finish();
}

std::string_view Tokenizer::TokenBytes(int32_t id) const {
  if (id < 0 || id >= vocab_size()) return {};
  return tables_->token_bytes[id];
}

bool Tokenizer::IsSpecial(int32_t id) const { return tables_->special_ids.contains(id); }

std::optional<int32_t> Tokenizer::FindToken(std::string_view token) const {
  const auto added = tables_->added_ids.find(token);
  return added == tables_->added_ids.end() ? tables_->bpe.Find(token) : added->second;
}

int32_t Tokenizer::vocab_size() const { return static_cast<int32_t>(tables_->token_bytes.size()); }

const std::map<std::string, std::string>& Tokenizer::named_tokens() const {
  return tables_->spec.named_tokens;
}

std::optional<int32_t> Tokenizer::eos_id() const {
  const auto eos = named_tokens().find("eos_token");
  return eos == named_tokens().end() ? std::nullopt : FindToken(eos->second);
}

bool Tokenizer::strips_leading_space() const { return tables_->spec.decoder.strip_leading_space; }

}  // namespace turnout

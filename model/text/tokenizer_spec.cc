#include "model/text/tokenizer_spec.h"

#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace turnout {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

// Tables are indexed by id. The largest real vocabularies are a sixteenth of this.
constexpr int64_t kMaxTokenId = 1 << 22;
constexpr size_t kMaxSteps = 64;
constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
// Digits follows Unicode 17, while regular expressions, there and here, follow Unicode 16.
constexpr std::string_view kNumeral = R"([\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}])";

absl::Status Unsupported(std::string_view what, const Json& value) {
  return absl::UnimplementedError(absl::StrCat(what, " ", value.dump().substr(0, 200), " is not supported"));
}

// Passes a file's text to `read`, and puts the path in any error, including those that JSON access throws.
absl::Status ReadFile(const fs::path& path, absl::FunctionRef<absl::Status(std::string_view)> read) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return absl::ErrnoToStatus(errno, path.string());
  std::ostringstream text;
  text << file.rdbuf();
  absl::Status status;
  try {
    status = read(absl::StripPrefix(text.view(), "\uFEFF"));
  } catch (const Json::exception& error) {
    status = absl::InvalidArgumentError(error.what());
  }
  return status.ok() ? status
                     : absl::Status(status.code(), absl::StrCat(path.string(), ": ", status.message()));
}

absl::Status ReadOptionalFile(const fs::path& path, absl::FunctionRef<void(std::string_view)> read) {
  const absl::Status status = ReadFile(path, [&](std::string_view text) {
    read(text);
    return absl::OkStatus();
  });
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

bool Has(const Json& object, const char* key) { return object.contains(key) && !object.at(key).is_null(); }

absl::StatusOr<int32_t> TokenId(const Json& value) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() >= kMaxTokenId)
    return Unsupported("token id", value);
  return value.get<int32_t>();
}

// Lists the steps of one stage, with sequences flattened. Each stage has its own name for a sequence's
// members.
absl::StatusOr<std::vector<const Json*>> Steps(const Json& root, const char* stage, const char* members) {
  std::vector<const Json*> steps;
  if (Has(root, stage)) steps.push_back(&root.at(stage));
  for (size_t i = 0; i < steps.size();) {
    const Json& step = *steps[i];
    if (step.at("type") != "Sequence") {
      ++i;
      continue;
    }
    auto at = steps.erase(steps.begin() + i);
    for (const Json& member : step.at(members)) at = steps.insert(at, &member) + 1;
    if (steps.size() > kMaxSteps) return Unsupported(absl::StrCat("a ", stage, " of length"), steps.size());
  }
  return steps;
}

absl::StatusOr<ReplaceStep> ReadReplace(const Json& step) {
  const std::string from = step.at("pattern").value("String", "");
  if (from.empty()) return Unsupported("Replace with the pattern", step.at("pattern"));
  return ReplaceStep{from, step.at("content")};
}

absl::Status ReadNormalizer(const Json& root, TokenizerSpec& spec) {
  ASSIGN_OR_RETURN(const auto steps, Steps(root, "normalizer", "normalizers"));
  for (const Json* step : steps) {
    const Json& type = step->at("type");
    if (type == "NFC") {
      spec.normalizer.emplace_back(NfcStep{});
    } else if (type == "Prepend") {
      spec.normalizer.emplace_back(PrependStep{step->at("prepend")});
    } else if (type == "Replace") {
      ASSIGN_OR_RETURN(spec.normalizer.emplace_back(), ReadReplace(*step));
    } else {
      return Unsupported("the normalizer", type);
    }
  }
  return absl::OkStatus();
}

absl::Status AddSplit(std::string_view pattern, TokenizerSpec& spec) {
  ASSIGN_OR_RETURN(Regex regex, Regex::Compile(pattern));
  spec.pre_tokenizer.emplace_back(SplitStep{std::move(regex)});
  return absl::OkStatus();
}

absl::Status ReadSplit(const Json& step, TokenizerSpec& spec) {
  const bool literal = step.at("pattern").contains("String");
  const std::string pattern = step.at("pattern").at(literal ? "String" : "Regex");
  SplitStep split;
  ASSIGN_OR_RETURN(split.regex, Regex::Compile(pattern, literal));
  if (step.at("behavior") == "Removed") {
    split.keep_matches = step.value("invert", false);
    split.keep_gaps = !split.keep_matches;
  } else if (step.at("behavior") != "Isolated") {
    return Unsupported("Split with the behavior", step.at("behavior"));
  }
  spec.pre_tokenizer.emplace_back(std::move(split));
  return absl::OkStatus();
}

absl::Status ReadMetaspace(const Json& step, TokenizerSpec& spec) {
  using enum SpaceStep::Prepend;
  const std::string space = step.at("replacement");
  const std::string scheme =
      step.value("prepend_scheme", step.value("add_prefix_space", true) ? "always" : "never");
  if (scheme != "always" && scheme != "first" && scheme != "never")
    return Unsupported("prepend_scheme", scheme);
  spec.pre_tokenizer.emplace_back(
      SpaceStep{space, scheme == "always" ? kAlways : (scheme == "first" ? kFirstPiece : kNever)});
  if (!step.value("split", true)) return absl::OkStatus();
  return AddSplit(absl::StrCat("\\Q", space, "\\E[^\\Q", space, "\\E]*"), spec);
}

absl::Status ReadPreTokenizer(const Json& root, TokenizerSpec& spec) {
  ASSIGN_OR_RETURN(const auto steps, Steps(root, "pre_tokenizer", "pretokenizers"));
  for (const Json* step : steps) {
    const Json& type = step->at("type");
    if (spec.bpe.byte_level) return Unsupported("after ByteLevel, the pre_tokenizer", type);
    if (type == "ByteLevel") {
      spec.bpe.byte_level = true;
      if (step->value("add_prefix_space", true)) {
        spec.pre_tokenizer.emplace_back(SpaceStep{" ", SpaceStep::Prepend::kAlways});
      }
      if (step->value("use_regex", true)) {
        RETURN_IF_ERROR(AddSplit(kGpt2Pattern, spec));
      }
    } else if (type == "Digits") {
      RETURN_IF_ERROR(
          AddSplit(absl::StrCat(kNumeral, step->value("individual_digits", false) ? "" : "+"), spec));
    } else if (type == "Split") {
      RETURN_IF_ERROR(ReadSplit(*step, spec));
    } else if (type == "Metaspace") {
      RETURN_IF_ERROR(ReadMetaspace(*step, spec));
    } else {
      return Unsupported("the pre_tokenizer", type);
    }
  }
  return absl::OkStatus();
}

// Older files write a merge as "t h", newer ones as ["t", "h"].
std::optional<BpeSpec::Merge> ReadMerge(const Json& merge, const BpeSpec& bpe) {
  std::vector<std::string_view> parts;
  if (merge.is_string()) {
    parts = absl::StrSplit(merge.get_ref<const std::string&>(), ' ');
  } else if (merge.is_array()) {
    for (const Json& part : merge) parts.emplace_back(part.get_ref<const std::string&>());
  }
  if (parts.size() != 2) return std::nullopt;
  const auto left = bpe.vocab.find(parts[0]);
  const auto right = bpe.vocab.find(parts[1]);
  const auto result = bpe.vocab.find(absl::StrCat(parts[0], parts[1]));
  if (left == bpe.vocab.end() || right == bpe.vocab.end() || result == bpe.vocab.end()) return std::nullopt;
  return BpeSpec::Merge{left->second, right->second, result->second};
}

absl::Status ReadModel(const Json& model, BpeSpec& bpe) {
  if (model.value("type", "BPE") != "BPE") return Unsupported("the model", model.at("type"));
  for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    if (Has(model, key) && model.at(key) != Json("") && model.at(key) != 0)
      return Unsupported(key, model.at(key));
  }
  bpe.fuse_unk = model.value("fuse_unk", false);
  bpe.byte_fallback = model.value("byte_fallback", false);
  bpe.ignore_merges = model.value("ignore_merges", false);
  bpe.vocab.reserve(model.at("vocab").size());
  for (const auto& [token, id] : model.at("vocab").get_ref<const Json::object_t&>()) {
    ASSIGN_OR_RETURN(bpe.vocab[token], TokenId(id));
  }
  if (Has(model, "unk_token")) {
    const auto unk = bpe.vocab.find(model.at("unk_token").get<std::string>());
    if (unk != bpe.vocab.end()) bpe.unk_id = unk->second;
  }
  for (const Json& entry : model.at("merges")) {
    const std::optional<BpeSpec::Merge> merge = ReadMerge(entry, bpe);
    if (!merge) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the merge ", entry.dump(), " does not join two tokens of the vocabulary into a third"));
    }
    bpe.merges.push_back(*merge);
  }
  return absl::OkStatus();
}

absl::Status ReadPostProcessor(const Json& root, TokenizerSpec& spec) {
  ASSIGN_OR_RETURN(const auto steps, Steps(root, "post_processor", "processors"));
  for (const Json* step : steps) {
    const Json& type = step->at("type");
    if (type == "ByteLevel") continue;  // It only adjusts offsets.
    if (type != "TemplateProcessing") return Unsupported("the post_processor", type);
    std::vector<int32_t> prefix;
    std::vector<int32_t>* side = &prefix;
    for (const Json& piece : step->at("single")) {
      if (piece.contains("Sequence")) {
        side = &spec.suffix_ids;
        continue;
      }
      const std::string name = piece.at("SpecialToken").at("id");
      for (const Json& id : step->at("special_tokens").at(name).at("ids")) {
        ASSIGN_OR_RETURN(side->emplace_back(), TokenId(id));
      }
    }
    spec.prefix_ids.insert(spec.prefix_ids.begin(), prefix.begin(), prefix.end());
  }
  return absl::OkStatus();
}

// Only decoders that give each token fixed bytes can be streamed.
absl::Status ReadDecoder(const Json& root, DecoderSpec& decoder) {
  ASSIGN_OR_RETURN(const auto steps, Steps(root, "decoder", "decoders"));
  if (steps.empty()) return Unsupported("the decoder", nullptr);
  bool fused = false;
  for (const Json* step : steps) {
    const Json& type = step->at("type");
    const bool spelled = !fused && !decoder.byte_fallback;
    if (type == "Replace" && spelled) {
      ASSIGN_OR_RETURN(decoder.replacements.emplace_back(), ReadReplace(*step));
    } else if (type == "ByteLevel" && spelled) {
      decoder.byte_level = fused = true;
    } else if (type == "ByteFallback" && spelled) {
      decoder.byte_fallback = true;
    } else if (type == "Fuse") {
      fused = true;
    } else if (type == "Strip" && fused && !decoder.strip_leading_space && step->at("content") == " " &&
               step->at("start") == 1 && step->at("stop") == 0) {
      decoder.strip_leading_space = true;
    } else {
      return Unsupported("the decoder", *step);
    }
  }
  return absl::OkStatus();
}

absl::Status ReadAddedTokens(const Json& root, TokenizerSpec& spec) {
  if (!Has(root, "added_tokens")) return absl::OkStatus();
  for (const Json& entry : root.at("added_tokens")) {
    ASSIGN_OR_RETURN(const int32_t id, TokenId(entry.at("id")));
    const bool special = entry.value("special", false);
    spec.added_tokens.push_back({.id = id,
                                 .content = entry.at("content"),
                                 .special = special,
                                 .normalized = entry.value("normalized", !special),
                                 .single_word = entry.value("single_word", false),
                                 .lstrip = entry.value("lstrip", false),
                                 .rstrip = entry.value("rstrip", false)});
  }
  return absl::OkStatus();
}

void ReadNamedTokens(const Json& config, TokenizerSpec& spec) {
  for (const auto& [key, value] : config.get_ref<const Json::object_t&>()) {
    if (!key.ends_with("_token")) continue;
    const Json& content = value.contains("content") ? value.at("content") : value;
    if (content.is_string()) spec.named_tokens.emplace(key, content);
  }
}

}  // namespace

absl::StatusOr<TokenizerSpec> ReadTokenizerSpec(const fs::path& folder) {
  TokenizerSpec spec;
  // "truncation" and "padding" are left unread, because Transformers too turns them off unless asked.
  RETURN_IF_ERROR(ReadFile(folder / "tokenizer.json", [&](std::string_view text) -> absl::Status {
    const Json root = Json::parse(text);
    RETURN_IF_ERROR(ReadModel(root.at("model"), spec.bpe));
    RETURN_IF_ERROR(ReadAddedTokens(root, spec));
    RETURN_IF_ERROR(ReadNormalizer(root, spec));
    RETURN_IF_ERROR(ReadPreTokenizer(root, spec));
    RETURN_IF_ERROR(ReadPostProcessor(root, spec));
    return ReadDecoder(root, spec.decoder);
  }));
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"}) {
    RETURN_IF_ERROR(ReadOptionalFile(
        folder / name, [&](std::string_view text) { ReadNamedTokens(Json::parse(text), spec); }));
  }
  return spec;
}

absl::StatusOr<std::map<std::string, std::string>> ReadChatTemplates(const fs::path& folder) {
  std::map<std::string, std::string> sources;
  RETURN_IF_ERROR(ReadOptionalFile(folder / "chat_template.jinja",
                                   [&](std::string_view text) { sources["default"] = text; }));
  RETURN_IF_ERROR(ReadOptionalFile(folder / "additional_chat_templates/tool_use.jinja",
                                   [&](std::string_view text) { sources["tool_use"] = text; }));
  if (!sources.empty()) return sources;
  RETURN_IF_ERROR(ReadOptionalFile(folder / "tokenizer_config.json", [&](std::string_view text) {
    const Json entry = Json::parse(text).value("chat_template", Json());
    if (entry.is_string()) {
      sources["default"] = entry;
    } else {
      for (const Json& named : entry) sources[named.at("name")] = named.at("template");
    }
  }));
  return sources;
}

}  // namespace turnout

#include "model/options.h"

#include <numeric>

#include "absl/strings/str_cat.h"

namespace turnout {
namespace {

int64_t MatrixBytes(WeightFormat format, int64_t rows, int64_t cols) {
  return static_cast<int64_t>(static_cast<double>(rows * RoundUp(cols, kWeightGroup)) *
                              BitsPerWeight(format) / 8);
}

}  // namespace

absl::Status CheckOptions(const ModelSpec& spec, const ModelOptions& options) {
  if (options.context < 0 || options.context > spec.max_positions) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a context of ", options.context, " tokens is outside the model's limit of ", spec.max_positions));
  }
  if (!(options.capacity_factor > 0))
    return absl::InvalidArgumentError("the capacity factor must be above 0");
  for (size_t layer = 0; options.experts && layer < options.experts->size(); ++layer) {
    int previous = -1;
    for (const int expert : (*options.experts)[layer]) {
      if (layer >= spec.layers.size() || expert >= spec.layers[layer].ffn.experts || expert <= previous) {
        return absl::InvalidArgumentError(
            absl::StrCat("expert ", expert, " of layer ", layer, " is out of order or not in the model"));
      }
      previous = expert;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<WeightFormat>> ParseWeightFormat(std::string_view name) {
  if (name == "auto") return std::nullopt;
  for (const WeightFormat format : {WeightFormat::kBf16, WeightFormat::kInt8, WeightFormat::kInt4}) {
    if (name == Name(format)) return format;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("the weight format \"", name, "\" is not auto, bf16, int8 or int4"));
}

absl::StatusOr<KvFormat> ParseKvFormat(std::string_view name) {
  if (name == "auto" || name == Name(KvFormat::kBf16)) return KvFormat::kBf16;
  if (name == Name(KvFormat::kInt8)) return KvFormat::kInt8;
  return absl::InvalidArgumentError(absl::StrCat("the KV format \"", name, "\" is not auto, bf16 or int8"));
}

MatrixFormats ChooseFormats(const ModelSpec& spec, std::optional<WeightFormat> weights) {
  const WeightFormat format = weights.value_or(WeightFormat::kBf16);
  // An int4 head would make the model less accurate than Q4_0 (docs/models.md has the figures).
  const WeightFormat finer = format == WeightFormat::kInt4 ? WeightFormat::kInt8 : format;
  return {.embedding = finer,
          .head = finer,
          .attention = format,
          .experts = spec.layers.front().ffn.mxfp4 ? WeightFormat::kMxfp4 : format};
}

std::vector<int> HeldExperts(const ModelSpec& spec, const ModelOptions& options, int layer) {
  if (options.experts)
    return layer < options.experts->size() ? (*options.experts)[layer] : std::vector<int>();
  std::vector<int> all(spec.layers[layer].ffn.experts);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

int64_t AttentionSideBytes(const ModelSpec& spec, std::optional<WeightFormat> weights) {
  const MatrixFormats formats = ChooseFormats(spec, weights);
  int64_t bytes = MatrixBytes(formats.head, spec.vocab, spec.hidden);
  if (!spec.tied_head) bytes += MatrixBytes(formats.embedding, spec.vocab, spec.hidden);
  for (const LayerSpec& layer : spec.layers) {
    const auto [heads, kv_heads, head_dim] = layer.attention.heads;
    bytes += MatrixBytes(formats.attention, (heads + 2 * kv_heads) * head_dim, spec.hidden);
    bytes += MatrixBytes(formats.attention, spec.hidden, heads * head_dim);
    if (layer.ffn.routed) bytes += MatrixBytes(WeightFormat::kBf16, layer.ffn.experts, spec.hidden);
  }
  return bytes;
}

int64_t BytesPerExpert(const ModelSpec& spec, std::optional<WeightFormat> weights, int layer) {
  const WeightFormat format = ChooseFormats(spec, weights).experts;
  const int width = spec.layers[layer].ffn.width;
  return MatrixBytes(format, 2 * width, spec.hidden) + MatrixBytes(format, spec.hidden, width);
}

int64_t WeightBytes(const ModelSpec& spec, const ModelOptions& options) {
  int64_t bytes = options.attention_side ? AttentionSideBytes(spec, options.weights) : 0;
  for (int layer = 0; layer < spec.layers.size(); ++layer) {
    bytes += std::ssize(HeldExperts(spec, options, layer)) * BytesPerExpert(spec, options.weights, layer);
  }
  return bytes;
}

std::vector<int64_t> KvPageBytesByKind(const ModelSpec& spec, KvFormat format, const Backend& backend) {
  std::vector<int64_t> bytes(spec.windows.size());
  for (const LayerSpec& layer : spec.layers) {
    bytes[layer.attention.kind] += backend.KvPageBytes(layer.attention.KvShapeFor(format));
  }
  return bytes;
}

}  // namespace turnout

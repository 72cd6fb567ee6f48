#include "tools/check/test_layer.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <utility>

#include "absl/status/status_macros.h"

namespace turnout {
namespace {

TensorView RandomView(uint64_t seed, int rows, int cols, float deviation) {
  return {.dtype = Dtype::kSynthetic,
          .rows = rows,
          .cols = cols,
          .row_stride = cols,
          .seed = MixBits(seed),
          .deviation = deviation};
}

}  // namespace

absl::StatusOr<std::unique_ptr<TestLayer>> TestLayer::Create(Backend& backend, const CheckCase& tested) {
  std::unique_ptr<TestLayer> layer(new TestLayer(backend, tested));
  RETURN_IF_ERROR(layer->Load());
  RETURN_IF_ERROR(layer->PoisonCache());
  return layer;
}

template <typename T>
T* TestLayer::Keep(absl::StatusOr<std::unique_ptr<T>> resource) {
  status_.Update(resource.status());
  return resource.ok() ? static_cast<T*>(resources_.emplace_back(*std::move(resource)).get()) : nullptr;
}

// Its outputs have a deviation of `gain` for inputs with one of 1. The first part is stored in bf16, so that
// both stored and synthetic sources are loaded.
const Matrix* TestLayer::RandomMatrix(WeightFormat format, int count, const std::vector<int>& part_rows,
                                      int cols, float gain, bool gated) {
  MatrixSource source = {
      .format = format, .parts = std::vector<std::vector<TensorView>>(count), .gated = gated};
  for (std::vector<TensorView>& parts : source.parts) {
    for (const int rows : part_rows)
      parts.push_back(RandomView(++seed_, rows, cols, gain / std::sqrt(1.0F * cols)));
  }
  TensorView& first = source.parts[0][0];
  std::vector<uint16_t> stored(size_t{1} * first.rows * cols);
  for (size_t i = 0; i < stored.size(); ++i) stored[i] = ToBf16(first.At(i / cols, i % cols));
  first.dtype = Dtype::kBf16;
  first.data = stored.data();
  return Keep(backend_.LoadMatrix(source));
}

const Vector* TestLayer::RandomVector(int size, float mean, float deviation) {
  const TensorView view = RandomView(++seed_, 1, size, deviation);
  std::vector<float> values(size);
  for (int i = 0; i < size; ++i) values[i] = mean + view.At(0, i);
  return Keep(backend_.LoadVector(values));
}

const Vector* TestLayer::RopeTable(int positions) {
  const int half = case_.rotary_dim / 2;
  if (half == 0) return nullptr;
  std::vector<float> table(size_t{2} * positions * half);
  for (int position = 0; position < positions; ++position) {
    for (int i = 0; i < half; ++i) {
      const float angle = position * std::pow(1000.0F, -1.0F * i / half);
      table[2 * position * half + i] = std::cos(angle);
      table[(2 * position + 1) * half + i] = std::sin(angle);
    }
  }
  return Keep(backend_.LoadVector(table));
}

absl::Status TestLayer::Load() {
  const CheckCase& c = case_;
  const auto [heads, kv_heads, head_dim] = c.heads;
  const int experts = std::max(c.experts, 1);
  const int positions = RoundUp(std::ranges::max(c.lengths), kPageTokens);

  int page_count = 0;
  for (const int length : c.lengths) page_count += CeilDiv(length, kPageTokens);
  std::vector<int32_t> free_pages(page_count);
  std::iota(free_pages.begin(), free_pages.end(), 0);
  std::ranges::shuffle(free_pages, std::minstd_rand());
  for (const int length : c.lengths) {
    pages_.emplace_back(free_pages.end() - CeilDiv(length, kPageTokens), free_pages.end());
    free_pages.resize(free_pages.size() - pages_.back().size());
  }

  // The embedding is small, so that an error in attention is not lost beside it.
  embed_ = {RandomMatrix(c.weights, 1, {c.vocab}, c.hidden, std::sqrt(1.0F * c.hidden)), 0.1F,
            RandomNorm(c.hidden)};
  attention_ = {.qkv = RandomMatrix(
                    c.weights, 1, {heads * head_dim, kv_heads * head_dim, kv_heads * head_dim}, c.hidden, 1),
                .bias = Bias((heads + 2 * kv_heads) * head_dim),
                .heads = c.heads,
                .qk_norm = c.qk_norm,
                .clip = c.clip,
                .rope = RopeTable(positions),
                .rotary_dim = c.rotary_dim,
                .scale = 1.25F / std::sqrt(1.0F * head_dim),
                .sinks = c.biases ? RandomVector(heads, 3, 1) : nullptr,
                .cache = Keep(backend_.CreateKvCache({c.kv, kv_heads, head_dim}, page_count))};
  if (c.qk_norm != QkNorm::kNone) {
    attention_.q_norm = RandomNorm(c.qk_norm == QkNorm::kPerHead ? head_dim : heads * head_dim);
    attention_.k_norm = RandomNorm(c.qk_norm == QkNorm::kPerHead ? head_dim : kv_heads * head_dim);
  }
  output_ = {RandomMatrix(c.weights, 1, {c.hidden}, heads * head_dim, 2), Bias(c.hidden), 0.75F};
  route_ = {.norm = RandomNorm(c.hidden), .top_k = c.top_k};
  if (c.experts > 0) {
    route_ = {route_.norm,   RandomMatrix(WeightFormat::kBf16, 1, {experts}, c.hidden, 1),
              Bias(experts), c.top_k,
              c.score,       c.renormalize,
              1.5F};
  }
  experts_ = {.gate_up = RandomMatrix(c.weights, experts, {c.width, c.width}, c.hidden, 1, true),
              .gate_up_bias = Bias(experts * 2 * c.width),
              .down = RandomMatrix(c.weights, experts, {c.hidden}, c.width, 1),
              .down_bias = Bias(experts * c.hidden),
              .activation = c.biases ? Activation::kClampedSwiGlu : Activation::kSwiGlu,
              .limit = 1.5F};
  combine_ = {0.8F, RandomNorm(c.hidden)};
  sample_ = {RandomMatrix(c.weights, 1, {c.vocab + 3}, c.hidden, 2), 1.5F, c.vocab};

  const int sequences = c.lengths.size();
  const WorkspaceShape shape = {.max_rows = page_count * kPageTokens,
                                .max_sequences = sequences,
                                .max_samples = std::max(8 * sequences, c.sampler_trials),
                                .max_positions = positions,
                                .hidden = c.hidden,
                                .heads = c.heads,
                                .windows = {c.window},
                                .experts = experts,
                                .top_k = c.top_k,
                                .expert_width = c.width,
                                .vocab = c.vocab + 3};
  workspace_ = Keep(backend_.CreateWorkspace(shape));
  expert_workspace_ = Keep(backend_.CreateWorkspace(shape));
  return status_;
}

absl::Status TestLayer::PoisonCache() {
  Batch batch;
  for (size_t i = 0; i < pages_.size(); ++i) AddSlice(batch, i, 0, pages_[i].size() * kPageTokens);
  EmbedOp poison = embed_;
  poison.scale = NAN;
  backend_.Begin(*workspace_, batch, false);
  backend_.Embed(*workspace_, poison);
  backend_.Project(*workspace_, attention_);
  backend_.Attend(*workspace_, attention_);
  backend_.End(*workspace_);
  return backend_.Finish(*workspace_).status();
}

int32_t TestLayer::Token(int sequence, int position) const {
  return HashPair(sequence, position) % case_.vocab;
}

void TestLayer::AddSlice(Batch& batch, int sequence, int first, int end) const {
  std::vector<int32_t> pages(pages_[sequence].begin(), pages_[sequence].begin() + CeilDiv(end, kPageTokens));
  if (case_.window > 0)
    std::fill_n(pages.begin(), std::max(0, first + 1 - case_.window) / kPageTokens, kNoPage);
  batch.sequences.push_back({static_cast<int>(batch.tokens.size()), end - first, first, {pages}});
  for (int position = first; position < end; ++position) batch.tokens.push_back(Token(sequence, position));
}

absl::StatusOr<std::vector<SampleResult>> TestLayer::Step(const Batch& batch, RoutedRows* routed) {
  Workspace& w = *workspace_;
  if (backend_.Begin(w, batch, routed == nullptr)) {
    backend_.Embed(w, embed_);
    backend_.Project(w, attention_);
    backend_.Attend(w, attention_);
    backend_.Output(w, output_);
    backend_.Route(w, route_);
    if (routed == nullptr) {
      backend_.RunExperts(w, experts_);
    } else {
      RETURN_IF_ERROR(backend_.ExportRouted(w, *routed));
      ASSIGN_OR_RETURN(const std::vector<std::byte> outputs, RunExperts(*routed));
      RETURN_IF_ERROR(backend_.ImportOutputs(w, outputs));
    }
    backend_.Combine(w, combine_);
    backend_.SampleTokens(w, sample_);
  }
  backend_.End(w);
  return backend_.Finish(w);
}

absl::StatusOr<std::vector<std::byte>> TestLayer::RunExperts(const RoutedRows& routed) {
  std::vector<std::byte> outputs(routed.rows.size() * routed.top_k);
  RETURN_IF_ERROR(backend_.ImportRouted(*expert_workspace_, routed));
  backend_.RunExperts(*expert_workspace_, experts_);
  RETURN_IF_ERROR(backend_.ExportOutputs(*expert_workspace_, outputs));
  return outputs;
}

std::vector<std::byte> TestLayer::Encode(const std::vector<float>& values) const {
  std::vector<uint16_t> narrow(values.size());
  std::ranges::transform(values, narrow.begin(), ToBf16);
  const std::span<const std::byte> bytes = backend_.Info().row_dtype == Dtype::kF32
                                               ? std::as_bytes(std::span(values))
                                               : std::as_bytes(std::span(narrow));
  return {bytes.begin(), bytes.end()};
}

std::vector<float> TestLayer::Decode(const std::vector<std::byte>& bytes) const {
  const TensorView view = {.dtype = backend_.Info().row_dtype, .data = bytes.data()};
  std::vector<float> values(bytes.size() / (view.dtype == Dtype::kF32 ? 4 : 2));
  for (size_t i = 0; i < values.size(); ++i) values[i] = view.At(0, i);
  return values;
}

}  // namespace turnout

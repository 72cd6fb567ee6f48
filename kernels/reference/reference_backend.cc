#include "kernels/reference/reference_backend.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <limits>
#include <numeric>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/routed_rows.h"
#include "kernels/sampler.h"

namespace turnout {
namespace {

using Floats = std::vector<float>;
using Rows = std::vector<Floats>;

float Dot(const float* a, const float* b, int count) {
  // Several running sums round less than one, and need not wait for each other.
  constexpr int kSums = 8;
  float sums[kSums] = {};
  int i = 0;
  for (; i + kSums <= count; i += kSums) {
    for (int lane = 0; lane < kSums; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  for (; i < count; ++i) sums[i % kSums] += a[i] * b[i];
  return std::accumulate(sums, sums + kSums, 0.0F);
}

float Sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

struct PlainVector : Vector {
  Floats values;
};

const Floats& Values(const Vector* vector) { return static_cast<const PlainVector*>(vector)->values; }

// Holds the values that the format's codes stand for.
struct PlainMatrix : Matrix {
  int rows = 0;
  int cols = 0;
  Floats values;

  const float* Row(int index, int row) const { return &values[(int64_t{index} * rows + row) * cols]; }
};

const PlainMatrix& Plain(const Matrix* matrix) { return *static_cast<const PlainMatrix*>(matrix); }

// Matrix `index` times `x`, plus that matrix's share of `bias`.
Floats Multiply(const Matrix* matrix, const Floats& x, const Vector* bias = nullptr, int index = 0) {
  const PlainMatrix& plain = Plain(matrix);
  CHECK_EQ(plain.cols, x.size());
  Floats y(plain.rows);
  for (int row = 0; row < plain.rows; ++row) {
    y[row] = Dot(plain.Row(index, row), x.data(), plain.cols);
    if (bias != nullptr) y[row] += Values(bias)[index * plain.rows + row];
  }
  return y;
}

// Normalises each run of as many values as the norm has weights.
void NormalizeRuns(const Norm& norm, std::span<float> x) {
  const Floats& weight = Values(norm.weight);
  const int size = static_cast<int>(weight.size());
  for (float* run = x.data(); run < x.data() + x.size(); run += size) {
    const float scale = 1 / std::sqrt(Dot(run, run, size) / static_cast<float>(size) + norm.epsilon);
    for (int i = 0; i < size; ++i) run[i] = run[i] * scale * weight[i];
  }
}

Rows Normalized(const Norm& norm, Rows rows) {
  for (Floats& row : rows) NormalizeRuns(norm, row);
  return rows;
}

void AddScaled(float scale, const float* x, std::span<float> sum) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += scale * x[i];
}

// `sink` joins the denominator alone.
void Softmax(Floats& x, float sink = -std::numeric_limits<float>::infinity()) {
  const float highest = std::max(sink, std::ranges::max(x));
  double sum = std::exp(sink - highest);
  for (float& value : x) sum += value = std::exp(value - highest);
  for (float& value : x) value /= static_cast<float>(sum);
}

void Rotate(const AttentionOp& op, int position, std::span<float> heads) {
  if (op.rotary_dim == 0) return;
  const int half = op.rotary_dim / 2;
  const float* cos = &Values(op.rope).at(static_cast<size_t>(position) * op.rotary_dim);
  const float* sin = cos + half;
  for (float* head = heads.data(); head < heads.data() + heads.size(); head += op.heads.head_dim) {
    for (int i = 0; i < half; ++i) {
      const float first = head[i];
      head[i] = first * cos[i] - head[i + half] * sin[i];
      head[i + half] = head[i + half] * cos[i] + first * sin[i];
    }
  }
}

void RoundToInt8(std::span<float> head) {
  float largest = 0;
  for (const float value : head) largest = std::max(largest, std::abs(value));
  if (largest < 1e-30F) return;
  const float scale = largest / 127;
  for (float& value : head) value = std::nearbyint(value / scale) * scale;
}

struct PlainKvCache : KvCache {
  KvShape shape;
  Rows pages;  // Each is empty until written, then [token][k, v][head][dim].

  int token_floats() const { return 2 * shape.kv_heads * shape.head_dim; }

  float* Token(const std::vector<int32_t>& table, int position) {
    Floats& page = pages.at(table.at(position / kPageTokens));
    page.resize(kPageTokens * token_floats(), std::numeric_limits<float>::quiet_NaN());
    return &page[position % kPageTokens * token_floats()];
  }
};

struct PlainWorkspace : Workspace {
  WorkspaceShape shape;
  const Batch* batch = nullptr;
  Rows residual;
  Rows normed;
  Rows queries;
  Rows attended;
  int top_k = 0;
  std::vector<int32_t> picks;  // These three are [row][top_k].
  Floats pick_weights;
  Rows outputs;
  Floats logits;
  std::vector<SampleResult> sampled;  // By the latest step.
  std::deque<std::vector<SampleResult>> unfinished;

  // Calls visit(row, position, sequence).
  template <typename Visit>
  void ForEachRow(Visit visit) const {
    for (const SequenceSlice& slice : batch->sequences) {
      for (int i = 0; i < slice.rows; ++i) visit(slice.first_row + i, slice.first_position + i, slice);
    }
  }
};

PlainWorkspace& Plain(Workspace& workspace) { return static_cast<PlainWorkspace&>(workspace); }

absl::Status CheckSize(size_t bytes, size_t rows, int width) {
  if (bytes == rows * width * sizeof(float)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(bytes, " bytes are not ", rows, " f32 rows of ", width));
}

absl::Status CopyOut(const Rows& rows, int width, std::span<std::byte> bytes) {
  absl::Status status = CheckSize(bytes.size(), rows.size(), width);
  for (size_t i = 0; status.ok() && i < rows.size(); ++i) {
    std::memcpy(&bytes[i * width * sizeof(float)], rows[i].data(), width * sizeof(float));
  }
  return status;
}

absl::Status CopyIn(std::span<const std::byte> bytes, size_t count, int width, Rows& rows) {
  absl::Status status = CheckSize(bytes.size(), count, width);
  rows.assign(count, Floats(width));
  for (size_t i = 0; status.ok() && i < count; ++i) {
    std::memcpy(rows[i].data(), &bytes[i * width * sizeof(float)], width * sizeof(float));
  }
  return status;
}

float Activate(const ExpertsOp& op, float gate, float up) {
  if (op.activation == Activation::kSwiGlu) return gate * Sigmoid(gate) * up;
  gate = std::min(gate, op.limit);
  return gate * Sigmoid(1.702F * gate) * (std::clamp(up, -op.limit, op.limit) + 1);
}

void AppendRow(WeightFormat format, const TensorView& view, int row, Floats& values) {
  if (format == WeightFormat::kBf16) {
    for (int col = 0; col < view.cols; ++col) values.push_back(view.At(row, col));
    return;
  }
  for (int col = 0; col < view.cols; col += kWeightGroup) {
    const QuantizedGroup group = QuantizeGroup(format, view, row, col);
    for (int i = 0; i < std::min(kWeightGroup, view.cols - col); ++i)
      values.push_back(group.Value(format, i));
  }
}

class ReferenceBackend final : public Backend {
 public:
  BackendInfo Info() const override {
    return {.device = "reference",
            .numerics_class = absl::StrCat("reference-", Sampler::Target()),
            .row_dtype = Dtype::kF32,
            .step_rows = 64,
            .step_samples = 64};
  }

  std::optional<int64_t> FreeDeviceBytes() const override { return std::nullopt; }

  int64_t KvPageBytes(const KvShape& shape) const override {
    return int64_t{kPageTokens} * 2 * shape.kv_heads * shape.head_dim * sizeof(float);
  }

  absl::StatusOr<std::unique_ptr<Matrix>> LoadMatrix(const MatrixSource& source) override {
    auto matrix = std::make_unique<PlainMatrix>();
    matrix->rows = source.rows();
    matrix->cols = source.cols();
    matrix->values.reserve(int64_t{source.count()} * matrix->rows * matrix->cols);
    for (const std::vector<TensorView>& parts : source.parts) {
      for (const TensorView& view : parts) {
        for (int row = 0; row < view.rows; ++row) AppendRow(source.format, view, row, matrix->values);
      }
    }
    return matrix;
  }

  absl::StatusOr<std::unique_ptr<Vector>> LoadVector(std::span<const float> values) override {
    auto vector = std::make_unique<PlainVector>();
    vector->values.assign(values.begin(), values.end());
    return vector;
  }

  absl::StatusOr<std::unique_ptr<KvCache>> CreateKvCache(const KvShape& shape, int pages) override {
    auto cache = std::make_unique<PlainKvCache>();
    cache->shape = shape;
    cache->pages.resize(pages);
    return cache;
  }

  absl::StatusOr<std::unique_ptr<Workspace>> CreateWorkspace(const WorkspaceShape& shape) override {
    auto workspace = std::make_unique<PlainWorkspace>();
    workspace->shape = shape;
    return workspace;
  }

  bool Begin(Workspace& workspace, const Batch& batch, bool /*repeatable*/) override {
    PlainWorkspace& w = Plain(workspace);
    // These loops need no limits, but a caller that breaks them would overrun another back end's buffers.
    CHECK_LE(batch.tokens.size(), w.shape.max_rows);
    CHECK_LE(batch.sequences.size(), w.shape.max_sequences);
    CHECK_LE(batch.samples.size(), w.shape.max_samples);
    CHECK_LT(w.unfinished.size(), 2);
    w.batch = &batch;
    return true;
  }

  void Embed(Workspace& workspace, const EmbedOp& op) override {
    PlainWorkspace& w = Plain(workspace);
    const PlainMatrix& table = Plain(op.table);
    w.residual.clear();
    for (int32_t token : w.batch->tokens) {
      if (token < 0) token = w.sampled.at(PendingSample(token)).chosen.token;
      CHECK_LT(token, table.rows);
      AddScaled(op.scale, table.Row(0, token), w.residual.emplace_back(table.cols));
    }
    w.normed = Normalized(op.next_norm, w.residual);
  }

  void Project(Workspace& workspace, const AttentionOp& op) override {
    PlainWorkspace& w = Plain(workspace);
    auto& cache = static_cast<PlainKvCache&>(*op.cache);
    const int dim = op.heads.head_dim;
    w.queries.resize(w.normed.size());
    w.ForEachRow([&](int row, int position, const SequenceSlice& slice) {
      Floats qkv = Multiply(op.qkv, w.normed[row], op.bias);
      const std::span<float> q = std::span(qkv).first(op.heads.heads * dim);
      const std::span<float> kv = std::span(qkv).subspan(q.size());
      const std::span<float> k = kv.first(op.heads.kv_heads * dim);
      if (op.qk_norm != QkNorm::kNone) {
        NormalizeRuns(op.q_norm, q);
        NormalizeRuns(op.k_norm, k);
      }
      if (op.clip > 0) {
        for (float& value : qkv) value = std::clamp(value, -op.clip, op.clip);
      }
      Rotate(op, position, q);
      Rotate(op, position, k);
      if (cache.shape.format == KvFormat::kInt8) {
        for (size_t first = 0; first < kv.size(); first += dim) RoundToInt8(kv.subspan(first, dim));
      }
      std::ranges::copy(kv, cache.Token(slice.pages[op.kind], position));
      w.queries[row].assign(q.begin(), q.end());
    });
  }

  void Attend(Workspace& workspace, const AttentionOp& op) override {
    PlainWorkspace& w = Plain(workspace);
    auto& cache = static_cast<PlainKvCache&>(*op.cache);
    const auto [heads, kv_heads, dim] = op.heads;
    const int window = w.shape.windows[op.kind];
    w.attended.assign(w.queries.size(), Floats(heads * dim));
    w.ForEachRow([&](int row, int position, const SequenceSlice& slice) {
      std::vector<const float*> seen;
      for (int p = window > 0 ? std::max(0, position + 1 - window) : 0; p <= position; ++p) {
        seen.push_back(cache.Token(slice.pages[op.kind], p));
      }
      Floats weights(seen.size());
      for (int head = 0; head < heads; ++head) {
        const int k_offset = head / (heads / kv_heads) * dim;
        const int v_offset = k_offset + kv_heads * dim;
        for (size_t i = 0; i < seen.size(); ++i) {
          weights[i] = op.scale * Dot(&w.queries[row][head * dim], seen[i] + k_offset, dim);
        }
        op.sinks != nullptr ? Softmax(weights, Values(op.sinks)[head]) : Softmax(weights);
        for (size_t i = 0; i < seen.size(); ++i) {
          AddScaled(weights[i], seen[i] + v_offset, std::span(w.attended[row]).subspan(head * dim, dim));
        }
      }
    });
  }

  void Output(Workspace& workspace, const OutputOp& op) override {
    PlainWorkspace& w = Plain(workspace);
    for (size_t row = 0; row < w.residual.size(); ++row) {
      AddScaled(op.scale, Multiply(op.projection, w.attended[row], op.bias).data(), w.residual[row]);
    }
  }

  void Route(Workspace& workspace, const RouteOp& op) override {
    PlainWorkspace& w = Plain(workspace);
    w.normed = Normalized(op.norm, w.residual);
    w.top_k = op.router != nullptr ? op.top_k : 1;
    w.picks.assign(w.normed.size() * w.top_k, 0);
    w.pick_weights.assign(w.picks.size(), 1);
    if (op.router == nullptr) return;
    for (size_t row = 0; row < w.normed.size(); ++row) {
      Floats logits = Multiply(op.router, w.normed[row], op.bias);
      Floats scores = logits;
      if (op.score == RouterScore::kSoftmax) {
        Softmax(scores);
      } else {
        std::ranges::transform(logits, scores.begin(), Sigmoid);
      }
      float sum = 0;
      for (size_t pick = row * w.top_k; pick < (row + 1) * w.top_k; ++pick) {
        const auto best = std::ranges::max_element(logits);
        *best = -std::numeric_limits<float>::infinity();
        w.picks[pick] = static_cast<int32_t>(best - logits.begin());
        sum += w.pick_weights[pick] = scores[w.picks[pick]];
      }
      for (float& weight : std::span(w.pick_weights).subspan(row * w.top_k, w.top_k)) {
        weight = (op.renormalize ? weight / sum : weight) * op.scale;
      }
    }
  }

  void RunExperts(Workspace& workspace, const ExpertsOp& op) override {
    PlainWorkspace& w = Plain(workspace);
    w.outputs.assign(w.picks.size(), Floats(w.shape.hidden));
    for (size_t pick = 0; pick < w.picks.size(); ++pick) {
      const int expert = w.picks[pick];
      if (expert < 0) continue;
      const Floats gate_up = Multiply(op.gate_up, w.normed[pick / w.top_k], op.gate_up_bias, expert);
      Floats activated(gate_up.size() / 2);
      for (size_t i = 0; i < activated.size(); ++i) {
        activated[i] = Activate(op, gate_up[i], gate_up[activated.size() + i]);
      }
      w.outputs[pick] = Multiply(op.down, activated, op.down_bias, expert);
    }
  }

  void Combine(Workspace& workspace, const CombineOp& op) override {
    PlainWorkspace& w = Plain(workspace);
    for (size_t row = 0; row < w.residual.size(); ++row) {
      Floats sum(w.shape.hidden);
      for (size_t pick = row * w.top_k; pick < (row + 1) * w.top_k; ++pick) {
        AddScaled(w.pick_weights[pick], w.outputs[pick].data(), sum);
      }
      AddScaled(op.scale, sum.data(), w.residual[row]);
    }
    w.normed = Normalized(op.next_norm, w.residual);
  }

  void SampleTokens(Workspace& workspace, const SampleOp& op) override {
    PlainWorkspace& w = Plain(workspace);
    w.logits.clear();
    w.sampled.clear();
    for (const Sample& sample : w.batch->samples) {
      Floats logits = Multiply(op.head, w.normed.at(sample.row));
      logits.resize(op.tokens);
      for (float& logit : logits) logit *= op.scale;
      w.sampled.push_back(sampler_.Choose(logits, sample));
      w.logits.insert(w.logits.end(), logits.begin(), logits.end());
    }
  }

  void End(Workspace& workspace) override {
    PlainWorkspace& w = Plain(workspace);
    w.sampled.resize(w.batch->samples.size());
    w.unfinished.push_back(w.sampled);
    w.batch = nullptr;
  }

  absl::StatusOr<std::vector<SampleResult>> Finish(Workspace& workspace) override {
    PlainWorkspace& w = Plain(workspace);
    CHECK(!w.unfinished.empty());
    std::vector<SampleResult> results = std::move(w.unfinished.front());
    w.unfinished.pop_front();
    return results;
  }

  absl::Status ExportRouted(Workspace& workspace, RoutedRows& routed) override {
    const PlainWorkspace& w = Plain(workspace);
    routed.top_k = w.top_k;
    routed.picks = w.picks;
    routed.rows.resize(w.normed.size() * w.shape.hidden * sizeof(float));
    return CopyOut(w.normed, w.shape.hidden, routed.rows);
  }

  absl::Status ImportRouted(Workspace& workspace, const RoutedRows& routed) override {
    PlainWorkspace& w = Plain(workspace);
    RETURN_IF_ERROR(CountRoutedRows(routed, w.shape).status());
    w.top_k = routed.top_k;
    w.picks = routed.picks;
    return CopyIn(routed.rows, w.picks.size() / w.top_k, w.shape.hidden, w.normed);
  }

  absl::Status ExportOutputs(Workspace& workspace, std::span<std::byte> outputs) override {
    const PlainWorkspace& w = Plain(workspace);
    return CopyOut(w.outputs, w.shape.hidden, outputs);
  }

  absl::Status ImportOutputs(Workspace& workspace, std::span<const std::byte> outputs) override {
    PlainWorkspace& w = Plain(workspace);
    return CopyIn(outputs, w.picks.size(), w.shape.hidden, w.outputs);
  }

  absl::StatusOr<std::vector<float>> ReadLogits(Workspace& workspace) override {
    return Plain(workspace).logits;
  }

 private:
  Sampler sampler_;
};

}  // namespace

std::unique_ptr<Backend> MakeReferenceBackend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace turnout

// The operands of a back end's operations: what a layer holds, and what each operation computes from it.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/formats.h"
#include "kernels/tensor.h"

namespace turnout {

// Storage in a back end's own layout. The back end makes it, the caller owns it, and it must not outlive the
// back end or go to another.
class Resource {
 public:
  Resource() = default;
  Resource(const Resource&) = delete;
  Resource& operator=(const Resource&) = delete;
  virtual ~Resource() = default;
};

class Matrix : public Resource {};     // Weights, [count][outputs][inputs].
class Vector : public Resource {};     // f32 values.
class KvCache : public Resource {};    // One layer's pages.
class Workspace : public Resource {};  // The activations of one batch.

struct MatrixSource {
  WeightFormat format = WeightFormat::kBf16;
  // parts[i] is matrix i (one for each expert held): views of equal width, stacked by rows.
  std::vector<std::vector<TensorView>> parts;
  // Each matrix is {gate, up}, two views of equal height, which the back end may interleave.
  bool gated = false;

  int count() const { return static_cast<int>(parts.size()); }
  int cols() const { return parts[0][0].cols; }
  int rows() const {
    int rows = 0;
    for (const TensorView& part : parts[0]) rows += part.rows;
    return rows;
  }
};

struct HeadShape {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
};

struct KvShape {
  KvFormat format = KvFormat::kBf16;
  int kv_heads = 0;
  int head_dim = 0;
};

// The most that a workspace must hold, over all layers and batches.
struct WorkspaceShape {
  int max_rows = 0;
  int max_sequences = 0;
  int max_samples = 0;
  int max_positions = 0;  // The context length.
  int hidden = 0;
  HeadShape heads;
  // For each kind of layer, the tokens that a query sees, itself included; 0 is all. Each kind has a page
  // table.
  std::vector<int> windows;
  int experts = 0;
  int top_k = 0;
  int expert_width = 0;  // The widest FFN's.
  int vocab = 0;         // Rows of the head.
};

// y = x / sqrt(mean(x^2) + epsilon) * weight.
struct Norm {
  const Vector* weight = nullptr;
  float epsilon = 0;
};

// residual = table[token] * scale; normed = next_norm(residual).
struct EmbedOp {
  const Matrix* table = nullptr;
  float scale = 1;
  Norm next_norm;
};

enum class QkNorm {
  kNone,
  kPerHead,   // The weights have head_dim values.
  kWholeRow,  // One norm over all heads; the weights have heads * head_dim values.
};

// q, k, v = clamp(qk_norm(qkv * normed + bias)); q and k are rotated; k and v are stored; then
// attended = softmax(scale * q . k) v, causally and within the window of the layer's kind.
struct AttentionOp {
  const Matrix* qkv = nullptr;
  const Vector* bias = nullptr;  // Optional.
  HeadShape heads;
  QkNorm qk_norm = QkNorm::kNone;
  Norm q_norm;
  Norm k_norm;
  float clip = 0;  // 0 is off.
  // [max_positions][cos, sin][rotary_dim / 2], with any attention factor multiplied in. Dimension i pairs
  // with i + rotary_dim / 2, and those from rotary_dim on stay as they are.
  const Vector* rope = nullptr;
  int rotary_dim = 0;
  float scale = 0;
  const Vector* sinks = nullptr;  // Optional: a logit for each head that joins the denominator alone.
  int kind = 0;
  KvCache* cache = nullptr;
  // From this op's Attend on, only rows that are sampled matter. A back end may drop others, also from
  // RoutedRows.
  bool last_layer = false;
};

// residual += scale * (projection * attended + bias).
struct OutputOp {
  const Matrix* projection = nullptr;
  const Vector* bias = nullptr;  // Optional.
  float scale = 1;
};

enum class RouterScore { kSoftmax, kSigmoid };

// normed = norm(residual). Each row picks the top_k experts by router * normed + bias, highest first and the
// lowest index among equals. Their weights are their scores, divided by the picks' sum if `renormalize`,
// times `scale`. With no router, each row picks expert 0 with weight 1.
struct RouteOp {
  Norm norm;
  const Matrix* router = nullptr;  // Always kBf16.
  const Vector* bias = nullptr;    // Optional.
  int top_k = 1;
  RouterScore score = RouterScore::kSoftmax;
  bool renormalize = false;
  float scale = 1;
};

enum class Activation {
  kSwiGlu,         // gate * sigmoid(gate) * up
  kClampedSwiGlu,  // g * sigmoid(1.702 g) * (u + 1), with g = min(gate, limit) and u = clamp(up, -limit,
                   // limit)
};

// For each pick: output = down[e] * activation(gate_up[e] * normed + bias) + bias.
struct ExpertsOp {
  const Matrix* gate_up = nullptr;
  const Vector* gate_up_bias = nullptr;  // Optional: [expert][gate, up][width].
  const Matrix* down = nullptr;
  const Vector* down_bias = nullptr;  // Optional: [expert][hidden].
  Activation activation = Activation::kSwiGlu;
  float limit = 0;
  float capacity_factor = 1.25F;  // Shapes the work items, never the result.
};

// residual += scale * (the sum, in routing order, of each pick's weight * output); normed =
// next_norm(residual).
struct CombineOp {
  float scale = 1;
  Norm next_norm;
};

// logits = scale * head * normed for each sample's row, over the first `tokens` rows of the head; then
// sampling.
struct SampleOp {
  const Matrix* head = nullptr;
  float scale = 1;
  int tokens = 0;
};

// The rows that an expert takes in one round.
inline int ExpertCapacity(float capacity_factor, int picks, int experts, int tile) {
  const auto even = static_cast<int>(std::ceil(double{capacity_factor} * picks / experts));
  return even > tile ? even : tile;
}

}  // namespace turnout

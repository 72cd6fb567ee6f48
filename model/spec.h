// What a model is, layer by layer, in terms that name no family.
#pragma once

#include <string>
#include <vector>

#include "kernels/operations.h"

namespace turnout {

// Past this, f32 no longer tells positions apart.
inline constexpr int kMaxPositions = 1 << 24;

struct RopeSpec {
  std::vector<float> radians_per_position;  // One for each pair of rotated dimensions.
  float attention_factor = 1;               // Multiplies both cos and sin.

  int rotary_dim() const { return 2 * static_cast<int>(radians_per_position.size()); }
};

struct AttentionSpec {
  HeadShape heads;
  int kind = 0;  // Indexes ModelSpec::windows and the page tables.
  float scale = 0;
  QkNorm qk_norm = QkNorm::kNone;
  float clip = 0;  // 0 is off.
  bool bias = false;
  bool sinks = false;

  KvShape KvShapeFor(KvFormat format) const { return {format, heads.kv_heads, heads.head_dim}; }
};

// A dense FFN is one expert, with no router, that every token picks.
struct FfnSpec {
  bool routed = false;
  int experts = 1;
  int top_k = 1;
  int width = 0;
  RouterScore score = RouterScore::kSoftmax;
  bool renormalize = false;
  bool bias = false;  // On the router and on both of an expert's matrices.
  Activation activation = Activation::kSwiGlu;
  float limit = 0;
  bool mxfp4 = false;  // The checkpoint's experts are quantised already.
};

struct LayerSpec {
  AttentionSpec attention;
  FfnSpec ffn;
};

struct ModelSpec {
  std::string family;  // config.json's model_type.
  int hidden = 0;
  int vocab = 0;          // Rows of the embedding and the head, which may be more than the tokenizer has.
  int max_positions = 0;  // The longest context that the model supports.
  bool tied_head = false;
  float norm_epsilon = 0;
  float embedding_scale = 1;
  float residual_scale = 1;
  float logit_scale = 1;
  RopeSpec rope;
  // For each kind of layer, the tokens that a query sees, itself included; 0 is all.
  std::vector<int> windows;
  std::vector<LayerSpec> layers;
};

}  // namespace turnout

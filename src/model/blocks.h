#pragma once

#include "model/reader.h"

// Readers of the blocks that families share. Each fills its part of a layer.
namespace tidepool {

inline constexpr Name kMixerNorm{"attn_norm", "input_layernorm"};

struct AttentionStyle {
  bool head_norms = false;  // on queries and keys
  bool gated = false;
  bool norms_less_one = false;
  bool adjacent_rope = false;
  int window = 0;
  bool without_rope = false;
};

void read_attention(const Reader& reader, int hidden, const AttentionStyle& style, Layer& layer);
void read_gated_delta(const Reader& reader, int hidden, Layer& layer);
// Nothing, if the layer has no router.
std::optional<Mixture> read_mixture(const Reader& reader, int hidden);
void read_feed_forward(const Reader& reader, int hidden, Layer& layer);

// Attention and a feed-forward block, each behind its norm.
Layer read_dense_layer(const Reader& reader, int hidden, const AttentionStyle& style);
// As the checkpoint's own family has it.
Layer read_family_layer(const Reader& reader, int hidden);

float read_epsilon(const Reader& reader);

}  // namespace tidepool

#pragma once

#include "model/families/reader.h"

// Readers of the blocks that families share. Each fills its part of a layer.
namespace tidepool {

inline constexpr Name kMixerNorm{"attn_norm", "input_layernorm"};
inline constexpr Name kFfnNorm{"ffn_norm", "post_attention_layernorm"};
inline constexpr Name kQueries{"attn_q", "self_attn.q_proj"};

struct AttentionStyle {
  bool head_norms = false;  // on queries and keys
  bool gated = false;
  bool norms_less_one = false;
  bool adjacent_rope = false;
  int window = 0;
  bool without_rope = false;
  bool sliding_rope = false;      // RoPE has other settings where there is a window
  bool sized_by_tensors = false;  // whatever the settings say; this needs head norms
  bool norms_values = false;      // and then values without a projection of their own take that of the keys
  std::optional<int> kv_layer;    // the earlier layer whose keys and values it attends to
};

void read_attention(const Reader& reader, int hidden, const AttentionStyle& style, Layer& layer);
// The layer's window, or 0. Unless the file says otherwise, one in `period` has none: the first of them, or the last.
int read_window(const Reader& reader, int period, bool first_is_full = false);
void read_gated_delta(const Reader& reader, int hidden, Layer& layer);
// Nothing, if the layer has no router.
std::optional<Mixture> read_mixture(const Reader& reader, int hidden, Activation activation);
void read_mlp(const Reader& reader, int hidden, Activation activation, Layer& layer);
// One or the other, with SiLU.
void read_feed_forward(const Reader& reader, int hidden, Layer& layer);

// Attention and a feed-forward block, each behind its norm.
Layer read_dense_layer(const Reader& reader, int hidden, const AttentionStyle& style);
// As the checkpoint's own family has it.
Layer read_family_layer(const Reader& reader, int hidden);

float read_epsilon(const Reader& reader);
// 0 if there is none.
float read_cap(const Reader& reader, Name name);

}  // namespace tidepool

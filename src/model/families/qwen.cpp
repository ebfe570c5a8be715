#include "model/families/families.h"

namespace tidepool {

// A Qwen configuration always has a sliding_window, which applies only when it is switched on, and to the later layers.
int read_qwen_window(const Reader& reader) {
  if (reader.find_count({"", "use_sliding_window"}).value_or(0) == 0) return 0;
  const auto kind = reader.find_text({"", "layer_types"});
  const bool slides =
      kind ? kind == "sliding_attention" : reader.layer_index() >= reader.find_count({"", "max_window_layers"});
  return slides ? reader.positive_count({"", "sliding_window"}) : 0;
}

Layer read_qwen2_layer(const Reader& reader, int hidden) {
  return read_dense_layer(reader, hidden, {.window = read_qwen_window(reader)});
}

Layer read_qwen3_layer(const Reader& reader, int hidden) {
  return read_dense_layer(reader, hidden, {.head_norms = true, .window = read_qwen_window(reader)});
}

// Files describe the order of mixers in three ways, but each layer's tensors tell as well.
Layer read_qwen35_layer(const Reader& reader, int hidden) {
  Layer layer;
  layer.mixer_norm = reader.norm(kMixerNorm, hidden, true);
  if (reader.has_tensor({"ssm_a", "linear_attn.A_log"})) {
    read_gated_delta(reader, hidden, layer);
  } else {
    read_attention(reader, hidden, {.head_norms = true, .gated = true, .norms_less_one = true}, layer);
  }
  layer.ffn_norm = reader.norm({"post_attention_norm", "post_attention_layernorm"}, hidden, true);
  read_feed_forward(reader, hidden, layer);
  return layer;
}

}  // namespace tidepool

#include "model/families/families.h"

// The families with LayerNorms in place of RMS norms.
namespace tidepool {
namespace {

Layer read_up_to_mlp(const Reader& reader, int hidden) {
  if (reader.has_module({"attn_q_norm"}) || reader.find_count({"", "qk_layernorm"}) == 1)
    reader.refuse("LayerNorms on queries and keys are not supported");
  Layer layer{.mixer_norm = reader.norm(kMixerNorm, hidden),
              .mixer_norm_bias = reader.norm_bias(kMixerNorm, hidden),
              .parallel = !reader.has_module(kFfnNorm)};
  read_attention(reader, hidden, {}, layer);
  if (layer.parallel) return layer;
  layer.ffn_norm = reader.norm(kFfnNorm, hidden);
  layer.ffn_norm_bias = reader.norm_bias(kFfnNorm, hidden);
  return layer;
}

}  // namespace

Layer read_phi2_layer(const Reader& reader, int hidden) {
  Layer layer = read_up_to_mlp(reader, hidden);
  const int width = reader.positive_count({"feed_forward_length", "intermediate_size"});
  layer.gate_up = reader.linear(hidden, {{{"ffn_up", "mlp.fc1"}, width}});
  layer.gate_up.source.activation = Activation::gelu;
  layer.down = reader.linear(width, {{{"ffn_down", "mlp.fc2"}, hidden}});
  return layer;
}

Layer read_stablelm_layer(const Reader& reader, int hidden) {
  Layer layer = read_up_to_mlp(reader, hidden);
  read_feed_forward(reader, hidden, layer);
  return layer;
}

}  // namespace tidepool

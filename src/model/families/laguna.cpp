#include "model/families/families.h"

namespace tidepool {
namespace {

void route_by_sigmoid(const Reader& reader, Mixture& mixture) {
  const int experts = mixture.routing().experts;
  mixture.routing().sigmoid = mixture.routing().normalized = true;
  for (const std::string_view name : {"mlp.experts.e_score_correction_bias", "mlp.gate.e_score_correction_bias"}) {
    if (const Name bias{"exp_probs_b.bias", name}; reader.has_tensor(bias))
      mixture.biases = reader.constants(bias, experts);
  }
  mixture.scales.values.assign(experts,
                               reader.positive_number({"expert_weights_scale", "moe_routed_scaling_factor"}, 1));
  mixture.logit_cap = read_cap(reader, {"", "moe_router_logit_softcapping"});
}

}  // namespace

// Qwen3's layer, with a gate on attention's result. GGUF does not say which layers slide: all but the first of four.
Layer read_laguna_layer(const Reader& reader, int hidden) {
  const bool may_slide = reader.is_gguf() || reader.find_text({"", "layer_types"});
  Layer layer = read_dense_layer(reader, hidden,
                                 {.head_norms = true,
                                  .window = may_slide ? read_window(reader, 4, true) : 0,
                                  .sliding_rope = true,
                                  .sized_by_tensors = true});
  auto& mixer = std::get<AttentionMixer>(layer.mixer);
  const Name gate{reader.has_module({"attn_g"}) ? "attn_g" : "attn_gate", "self_attn.g_proj"};  // Ollama's name first
  const int heads = mixer.shape.heads;
  mixer.output_gate =
      reader.linear(hidden, {{gate, reader.weight(gate).rows == heads ? heads : heads * mixer.shape.head_size}});
  if (layer.mixture) route_by_sigmoid(reader, *layer.mixture);
  return layer;
}

}  // namespace tidepool

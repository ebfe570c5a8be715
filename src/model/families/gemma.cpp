#include <cmath>

#include "model/families/families.h"

namespace tidepool {
namespace {

constexpr int kGemma2Period = 2;  // of layers with full attention
constexpr int kGemma3Period = 6;

// From Gemma 2 on, each block has a norm on either side.
Layer read_normed_layer(const Reader& reader, int hidden, const AttentionStyle& style) {
  const auto norm = [&](Name name) { return reader.norm(name, hidden, style.norms_less_one); };
  Layer layer{.mixer_norm = norm(kMixerNorm),
              .ffn_norm = norm({"ffn_norm", "pre_feedforward_layernorm"}),
              .output_norms = OutputNorms{norm({"post_attention_norm", "post_attention_layernorm"}),
                                          norm({"post_ffw_norm", "post_feedforward_layernorm"})}};
  read_attention(reader, hidden, style, layer);
  read_mlp(reader, hidden, Activation::gelu, layer);
  return layer;
}

// GGUF has no key for the scale. It departs from the usual one in the 27B models alone, which their depth tells apart.
void scale_scores(const Reader& reader, int hidden, int depth_of_27b, Layer& layer) {
  auto& mixer = std::get<AttentionMixer>(layer.mixer);
  const int usual =
      reader.find_count({"block_count"}) == depth_of_27b ? hidden / mixer.shape.heads : mixer.shape.head_size;
  mixer.score_scale = 1 / std::sqrt(reader.positive_number({"", "query_pre_attn_scalar"}, usual));
}

// The last layers of the small models attend to the keys and values of the last earlier one of their kind.
std::optional<int> find_kv_layer(const Reader& reader) {
  const int owners = reader.positive_count({"block_count", "num_hidden_layers"}) -
                     reader.find_count({"attention.shared_kv_layers", "num_kv_shared_layers"}).value_or(0);
  if (reader.layer_index() < owners) return {};
  for (int index = owners - 1; index >= 0; --index) {
    if (read_window(reader.layer(index), kGemma3Period) == read_window(reader, kGemma3Period)) return index;
  }
  reader.refuse("a layer shares keys and values, and none of its kind has any");
}

void add_experts(const Reader& reader, int hidden, Layer& layer) {
  layer.mixture = read_mixture(reader, hidden, Activation::gelu);
  if (!layer.mixture) return;
  Mixture& mixture = *layer.mixture;
  const Name ollamas{"ffn_gate_inp.per_expert_scale"};
  mixture.scales =
      reader.constants(reader.has_tensor(ollamas) ? ollamas : Name{"ffn_down_exps.scale", "router.per_expert_scale"},
                       mixture.routing().experts);
  mixture.router_norm = reader.constants({"ffn_gate_inp.scale", "router.scale"}, hidden);
  for (float& weight : mixture.router_norm.values) weight /= std::sqrt(static_cast<float>(hidden));
  mixture.input_norm = reader.norm({"pre_ffw_norm_2", "pre_feedforward_layernorm_2"}, hidden);
  mixture.output_norm = reader.norm({"post_ffw_norm_2", "post_feedforward_layernorm_2"}, hidden);
  mixture.dense_output_norm = reader.norm({"post_ffw_norm_1", "post_feedforward_layernorm_1"}, hidden);
}

// One for all layers.
int token_input_width(const Reader& reader) {
  return reader.layer(-1).find_count({"embedding_length_per_layer_input", "hidden_size_per_layer_input"}).value_or(0);
}

}  // namespace

Layer read_gemma_layer(const Reader& reader, int hidden) {
  Layer layer{.mixer_norm = reader.norm(kMixerNorm, hidden, true), .ffn_norm = reader.norm(kFfnNorm, hidden, true)};
  read_attention(reader, hidden, {}, layer);
  read_mlp(reader, hidden, Activation::gelu, layer);
  return layer;
}

Layer read_gemma2_layer(const Reader& reader, int hidden) {
  Layer layer =
      read_normed_layer(reader, hidden, {.norms_less_one = true, .window = read_window(reader, kGemma2Period)});
  scale_scores(reader, hidden, 46, layer);
  std::get<AttentionMixer>(layer.mixer).shape.score_cap =
      read_cap(reader, {"attn_logit_softcapping", "attn_logit_softcapping"});
  return layer;
}

Layer read_gemma3_layer(const Reader& reader, int hidden) {
  Layer layer = read_normed_layer(
      reader, hidden,
      {.head_norms = true, .norms_less_one = true, .window = read_window(reader, kGemma3Period), .sliding_rope = true});
  scale_scores(reader, hidden, 62, layer);
  return layer;
}

Layer read_gemma4_layer(const Reader& reader, int hidden) {
  Layer layer = read_normed_layer(reader, hidden,
                                  {.head_norms = true,
                                   .window = read_window(reader, kGemma3Period),
                                   .sliding_rope = true,
                                   .sized_by_tensors = true,
                                   .norms_values = true,
                                   .kv_layer = find_kv_layer(reader)});
  std::get<AttentionMixer>(layer.mixer).score_scale = 1;
  add_experts(reader, hidden, layer);
  if (const int width = token_input_width(reader); width > 0) {
    layer.token_gate = {reader.linear(hidden, {{{"inp_gate", "per_layer_input_gate"}, width}}),
                        reader.linear(width, {{{"proj", "per_layer_projection"}, hidden}}),
                        reader.norm({"post_norm", "post_per_layer_input_norm"}, hidden)};
  }
  if (const Name scale{"layer_output_scale.weight", "layer_scalar"}; reader.has_tensor(scale))
    layer.output_norms->scale = reader.constants(scale, 1).values.front();
  return layer;
}

void finish_gemma(const Reader& reader, Model& model) {
  model.embedding_scale = std::sqrt(static_cast<float>(model.hidden));
  model.logit_cap = read_cap(reader, {"final_logit_softcapping", "final_logit_softcapping"});
  if (!model.layers.front().token_gate) return;
  const int width = token_input_width(reader);
  const auto all = static_cast<int>(std::min<size_t>(width * model.layers.size(), Reader::kMaxCount));
  model.token_inputs = {reader.linear(all, {{{"per_layer_token_embd", "embed_tokens_per_layer"}, model.vocabulary}}),
                        reader.linear(model.hidden, {{{"per_layer_model_proj", "per_layer_model_projection"}, all}}),
                        reader.norm({"per_layer_proj_norm", "per_layer_projection_norm"}, width)};
  if (model.token_inputs->table.source.parts.front().awq != nullptr) reader.refuse("an AWQ embedding is not supported");
  model.token_inputs->table.source.lookup_only = true;
}

}  // namespace tidepool

#include "model/families/families.h"

// Llama and its close relatives.
namespace tidepool {
namespace {

int window_of_all_layers(const Reader& reader) {
  const int window = reader.find_count({"attention.sliding_window", "sliding_window"}).value_or(0);
  return window < reader.trained_context() ? window : 0;
}

}  // namespace

// GGUF interleaves the two halves of each query and key head, which RoPE can follow without moving a weight.
Layer read_llama_layer(const Reader& reader, int hidden) {
  return read_dense_layer(reader, hidden, {.adjacent_rope = reader.is_gguf()});
}

// GGUF files call it llama, and leave the window out.
Layer read_mistral_layer(const Reader& reader, int hidden) {
  return read_dense_layer(reader, hidden, {.adjacent_rope = reader.is_gguf(), .window = window_of_all_layers(reader)});
}

Layer read_phi3_layer(const Reader& reader, int hidden) {
  return read_dense_layer(reader, hidden, {.window = window_of_all_layers(reader)});
}

// GGUF files do not say which layers go without RoPE; in every published one it is each fourth.
Layer read_smollm3_layer(const Reader& reader, int hidden) {
  const bool turns = reader.find_count({"", "no_rope_layers"}).value_or((reader.layer_index() + 1) % 4) != 0;
  return read_dense_layer(
      reader, hidden, {.adjacent_rope = reader.is_gguf(), .window = read_qwen_window(reader), .without_rope = !turns});
}

Layer read_granite_layer(const Reader& reader, int hidden) {
  if (reader.has_tensor({"ssm_a", "mamba.A_log"})) reader.refuse("Mamba layers are not supported");
  const bool without_rope = reader.find_text({"", "position_embedding_type"}) == "nope" ||
                            reader.find_count({"rope.scaling.finetuned", ""}) == 0;
  Layer layer = read_dense_layer(reader, hidden, {.adjacent_rope = reader.is_gguf(), .without_rope = without_rope});
  float& scale = std::get<AttentionMixer>(layer.mixer).score_scale;
  scale = reader.positive_number({"attention.scale", "attention_multiplier"}, scale);
  return layer;
}

// Granite damps what each block adds to the residual stream. Keeping the stream divided by that factor leaves the
// blocks as they are in other families, since norms see only its direction.
void finish_granite(const Reader& reader, Model& model) {
  const float residual = reader.positive_number({"residual_scale", "residual_multiplier"}, 1);
  model.embedding_scale = reader.positive_number({"embedding_scale", "embedding_multiplier"}, 1) / residual;
  model.epsilon /= residual * residual;
  const float divisor = reader.positive_number({"logit_scale", "logits_scaling"}, 1);
  for (float& weight : model.output_norm.values) weight /= divisor;
}

}  // namespace tidepool

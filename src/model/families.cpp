#include <algorithm>
#include <array>

#include "base/error.h"
#include "model/blocks.h"

namespace tidepool {
namespace {

// A Qwen configuration always has a sliding_window, which applies only when it is switched on, and to the later layers.
int qwen_window(const Reader& reader) {
  if (reader.find_count({"", "use_sliding_window"}).value_or(0) == 0) return 0;
  const auto kind = reader.find_text({"", "layer_types"});
  const bool slides =
      kind ? kind == "sliding_attention" : reader.layer_index() >= reader.find_count({"", "max_window_layers"});
  return slides ? reader.positive_count({"", "sliding_window"}) : 0;
}

// GGUF interleaves the two halves of each query and key head, which RoPE can follow without moving a weight.
Layer read_llama_layer(const Reader& reader, int hidden) {
  return read_dense_layer(reader, hidden, {.adjacent_rope = reader.is_gguf()});
}

// GGUF files call it llama, and leave the window out.
Layer read_mistral_layer(const Reader& reader, int hidden) {
  const int window = reader.find_count({"attention.sliding_window", "sliding_window"}).value_or(0);
  return read_dense_layer(
      reader, hidden, {.adjacent_rope = reader.is_gguf(), .window = window < reader.trained_context() ? window : 0});
}

// GGUF files do not say which layers go without RoPE; in every published one it is each fourth.
Layer read_smollm3_layer(const Reader& reader, int hidden) {
  const bool turns = reader.find_count({"", "no_rope_layers"}).value_or((reader.layer_index() + 1) % 4) != 0;
  return read_dense_layer(reader, hidden,
                          {.adjacent_rope = reader.is_gguf(), .window = qwen_window(reader), .without_rope = !turns});
}

float granite_factor(const Reader& reader, Name name, float fallback = 1) {
  const auto factor = static_cast<float>(reader.find_number(name).value_or(fallback));
  if (!(factor > 1e-6F && factor < 1e6F)) reader.refuse(reader.setting_name(name) + " is out of range");
  return factor;
}

Layer read_granite_layer(const Reader& reader, int hidden) {
  if (reader.has_tensor({"ssm_a", "mamba.A_log"})) reader.refuse("Mamba layers are not supported");
  const bool without_rope = reader.find_text({"", "position_embedding_type"}) == "nope" ||
                            reader.find_count({"rope.scaling.finetuned", ""}) == 0;
  Layer layer = read_dense_layer(reader, hidden, {.adjacent_rope = reader.is_gguf(), .without_rope = without_rope});
  float& scale = std::get<AttentionMixer>(layer.mixer).score_scale;
  scale = granite_factor(reader, {"attention.scale", "attention_multiplier"}, scale);
  return layer;
}

// Granite damps what each block adds to the residual stream. Keeping the stream divided by that factor leaves the
// blocks as they are in other families, since norms see only its direction.
void scale_granite(const Reader& reader, Model& model) {
  const float residual = granite_factor(reader, {"residual_scale", "residual_multiplier"});
  model.embedding_scale = granite_factor(reader, {"embedding_scale", "embedding_multiplier"}) / residual;
  model.epsilon /= residual * residual;
  const float divisor = granite_factor(reader, {"logit_scale", "logits_scaling"});
  for (float& weight : model.output_norm.values) weight /= divisor;
}

Layer read_qwen2_layer(const Reader& reader, int hidden) {
  return read_dense_layer(reader, hidden, {.window = qwen_window(reader)});
}

Layer read_qwen3_layer(const Reader& reader, int hidden) {
  return read_dense_layer(reader, hidden, {.head_norms = true, .window = qwen_window(reader)});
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

struct Family {
  Name architecture;  // the text part of a multimodal Hugging Face model adds _text
  Layer (*read_layer)(const Reader&, int hidden);
  bool norms_less_one = false;
  void (*adjust)(const Reader&, Model&) = nullptr;
};

constexpr std::array kFamilies = {
    Family{{"granite", "granite"}, read_granite_layer, false, scale_granite},
    Family{{"granitehybrid", "granitemoehybrid"}, read_granite_layer, false, scale_granite},
    Family{{"granitemoe", "granitemoe"}, read_granite_layer, false, scale_granite},
    Family{{"llama", "llama"}, read_llama_layer},
    Family{{"mistral", "mistral"}, read_mistral_layer},
    Family{{"mixtral", "mixtral"}, read_mistral_layer},
    Family{{"qwen2", "qwen2"}, read_qwen2_layer},
    Family{{"qwen3", "qwen3"}, read_qwen3_layer},
    Family{{"qwen3moe", "qwen3_moe"}, read_qwen3_layer},
    Family{{"qwen35", "qwen3_5"}, read_qwen35_layer, true},
    Family{{"qwen35moe", "qwen3_5_moe"}, read_qwen35_layer, true},
    Family{{"smollm3", "smollm3"}, read_smollm3_layer},
};

const Family& find_family(const Reader& reader) {
  std::string supported;
  for (const Family& family : kFamilies) {
    const std::string name(reader.is_gguf() ? family.architecture.gguf : family.architecture.huggingface);
    if (reader.architecture() == name || reader.architecture() == name + "_text") return family;
    supported += (supported.empty() ? "" : ", ") + name;
  }
  fail("the architecture '{}' is not supported; choose a model of one of these: {}", reader.architecture(), supported);
}

}  // namespace

Layer read_family_layer(const Reader& reader, int hidden) { return find_family(reader).read_layer(reader, hidden); }

void apply_format(const KvFormat& format, Model& model) {
  for (Layer& layer : model.layers) {
    if (auto* attention = std::get_if<AttentionMixer>(&layer.mixer)) {
      attention->shape.key_type = format.keys;
      attention->shape.value_type = format.values;
      attention->shape.index_bits = std::min(format.index_bits, kMaxCodeBits / attention->shape.head_size);
    }
  }
}

Model read_model(const Checkpoint& checkpoint, const KvFormat& format) {
  const Reader reader(checkpoint);
  const Family& family = find_family(reader);
  Model model{.checkpoint = checkpoint,
              .family = std::string(family.architecture.gguf),
              .hidden = reader.positive_count({"embedding_length", "hidden_size"}),
              .vocabulary = reader.tensor({"token_embd.weight", "embed_tokens.weight"}).rows,
              .trained_context = reader.trained_context(),
              .epsilon = read_epsilon(reader)};

  constexpr Name kEmbedding{"token_embd", "embed_tokens"};
  const bool tied =
      !reader.has_tensor({"output.weight", "lm_head.weight"}) && reader.find_count({"", "tie_word_embeddings"}) != 0;
  model.embedding = reader.linear(model.hidden, {{kEmbedding, model.vocabulary}});
  model.head = reader.linear(model.hidden, {{tied ? kEmbedding : Name{"output", "lm_head"}, model.vocabulary}});
  model.output_norm = reader.norm({"output_norm", "norm"}, model.hidden, family.norms_less_one);

  // GGUF counts the blocks that predict further tokens, which plain decoding skips.
  const int layers = reader.positive_count({"block_count", "num_hidden_layers"}) -
                     reader.find_count({"nextn_predict_layers", ""}).value_or(0);
  if (layers <= 0) reader.refuse("it has no decoder layers");
  for (int index = 0; index < layers; ++index)
    model.layers.push_back(family.read_layer(reader.layer(index), model.hidden));
  apply_format(format, model);
  if (family.adjust != nullptr) family.adjust(reader, model);
  return model;
}

}  // namespace tidepool

#include "model/model.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "kv/chunk_bytes.h"
#include "model/families/families.h"

namespace tidepool {
namespace {

struct Family {
  Name architecture;  // the text part of a multimodal Hugging Face model adds _text
  Layer (*read_layer)(const Reader&, int hidden);
  bool norms_less_one = false;
  void (*finish)(const Reader&, Model&) = nullptr;
  std::string_view defaults = "{}";  // what config.json may leave out
};

constexpr std::string_view kGemma3Defaults =
    R"({"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131072, "rope_theta": 1e6, "sliding_window": 4096})";

constexpr std::array kFamilies = {
    Family{{"gemma", "gemma"}, read_gemma_layer, true, finish_gemma},
    Family{{"gemma2", "gemma2"}, read_gemma2_layer, true, finish_gemma},
    Family{{"gemma3", "gemma3"}, read_gemma3_layer, true, finish_gemma, kGemma3Defaults},
    Family{{"gemma4", "gemma4"}, read_gemma4_layer, false, finish_gemma},
    Family{{"gemma4", "gemma4_unified"}, read_gemma4_layer, false, finish_gemma},
    Family{{"granite", "granite"}, read_granite_layer, false, finish_granite},
    Family{{"granitehybrid", "granitemoehybrid"}, read_granite_layer, false, finish_granite},
    Family{{"granitemoe", "granitemoe"}, read_granite_layer, false, finish_granite},
    Family{{"internlm2", ""}, read_llama_layer},
    Family{{"laguna", "laguna"}, read_laguna_layer},
    Family{{"llama", "llama"}, read_llama_layer},
    Family{{"mistral", "mistral"}, read_mistral_layer},
    Family{{"mixtral", "mixtral"}, read_mistral_layer},
    Family{{"phi2", "phi"}, read_phi2_layer},
    Family{{"phi3", "phi3"}, read_phi3_layer},
    Family{{"qwen2", "qwen2"}, read_qwen2_layer},
    Family{{"qwen3", "qwen3"}, read_qwen3_layer},
    Family{{"qwen3moe", "qwen3_moe"}, read_qwen3_layer},
    Family{{"qwen35", "qwen3_5"}, read_qwen35_layer, true},
    Family{{"qwen35moe", "qwen3_5_moe"}, read_qwen35_layer, true},
    Family{{"smollm3", "smollm3"}, read_smollm3_layer},
    Family{{"stablelm", "stablelm"}, read_stablelm_layer},
};

const Family& find_family(const Reader& reader) {
  std::set<std::string> supported;
  for (const Family& family : kFamilies) {
    const std::string name(reader.is_gguf() ? family.architecture.gguf : family.architecture.huggingface);
    if (name.empty()) continue;
    if (reader.architecture() == name || reader.architecture() == name + "_text") return family;
    supported.insert(name);
  }
  fail("the architecture '{}' is not supported; choose a model of one of these: {}", reader.architecture(),
       fmt::join(supported, ", "));
}

void read_ends(const Reader& reader, const Family& family, Model& model) {
  constexpr Name kEmbedding{"token_embd", "embed_tokens"};
  constexpr Name kHead{"output", "lm_head"};
  const bool tied = !reader.has_module(kHead) && reader.find_count({"", "tie_word_embeddings"}) != 0;
  model.embedding = reader.linear(model.hidden, {{kEmbedding, model.vocabulary}});
  if (model.embedding.source.parts.front().awq != nullptr) reader.refuse("an AWQ embedding is not supported");
  model.embedding.source.lookup_only = !tied;
  model.head = reader.linear(model.hidden, {{tied ? kEmbedding : kHead, model.vocabulary}});
  model.embedding.source.makes_logits = model.head.source.makes_logits = true;
  const Name norm{"output_norm", reader.has_module({"", "final_layernorm"}) ? "final_layernorm" : "norm"};
  model.output_norm = reader.norm(norm, model.hidden, family.norms_less_one);
  if (model.layers.back().mixer_norm_bias.present()) model.output_norm_bias = reader.norm_bias(norm, model.hidden);
}

// Without a layer of full attention there would be no chunks, on which all caching stands.
bool mixes_windows_and_full_attention(const Model& model) {
  const auto any = [&](bool slides) {
    return std::ranges::any_of(model.layers, [&](const Layer& layer) {
      return layer.attention() != nullptr && (layer.attention()->shape.window > 0) == slides;
    });
  };
  return any(true) && any(false);
}

}  // namespace

void Model::check_files_unchanged() const {
  checkpoint.check_unchanged();
  if (drafter) drafter->check_files_unchanged();
}

Layer read_family_layer(const Reader& reader, int hidden) { return find_family(reader).read_layer(reader, hidden); }

void apply_format(const KvFormat& format, Model& model) {
  constexpr int kUsualCodeBits = 128;
  for (Layer& layer : model.layers) {
    if (auto* attention = std::get_if<AttentionMixer>(&layer.mixer)) {
      attention->shape.key_type = format.keys;
      attention->shape.value_type = format.values;
      const int size = attention->shape.head_size;
      attention->shape.index_bits =
          std::clamp(format.index_bits.value_or(kUsualCodeBits / size), 1, kMaxCodeBits / size);
      attention->named_index_bits = index_bits_in_version_1(format.index_bits.value_or(4), size);
    }
  }
}

Model read_model(const Checkpoint& checkpoint, const KvFormat& format) {
  const Reader file(checkpoint);
  const Family& family = find_family(file);
  const Reader reader = file.is_gguf() ? file : file.with_defaults(nlohmann::json::parse(family.defaults));
  Model model{.checkpoint = checkpoint,
              .family = std::string(family.architecture.gguf),
              .hidden = reader.positive_count({"embedding_length", "hidden_size"}),
              .vocabulary = reader.tensor({"token_embd.weight", "embed_tokens.weight"}).rows,
              .trained_context = reader.trained_context(),
              .epsilon = read_epsilon(reader)};

  // GGUF counts the blocks that predict further tokens, which plain decoding skips.
  const int layers = reader.positive_count({"block_count", "num_hidden_layers"}) -
                     reader.find_count({"nextn_predict_layers", ""}).value_or(0);
  if (layers <= 0) reader.refuse("it has no decoder layers");
  for (int index = 0; index < layers; ++index)
    model.layers.push_back(family.read_layer(reader.layer(index), model.hidden));
  if (std::ranges::none_of(model.layers, [](const Layer& layer) { return layer.attention() != nullptr; }))
    reader.refuse("it has no attention layer");
  read_ends(reader, family, model);
  model.rings = mixes_windows_and_full_attention(model);
  apply_format(format, model);
  if (family.finish != nullptr) family.finish(reader, model);
  return model;
}

}  // namespace tidepool

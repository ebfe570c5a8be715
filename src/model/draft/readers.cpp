#include "model/draft/readers.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/printable.h"
#include "model/families/blocks.h"

namespace tidepool {
namespace {

using nlohmann::json;

constexpr std::array<std::string_view, 4> kDflashArchitectures = {"dflash", "dflash-draft", "qwen35-dflash-draft",
                                                                  "gemma4-dflash-draft"};
constexpr Name kHidden{"embedding_length", "hidden_size"};

void expect_same(const Checkpoint& drafter, const Model& target, std::string_view what, int64_t own, int64_t targets) {
  if (own == targets) return;
  fail("the drafter {} is for another model: its {} is {}, and that of {} is {}; choose a drafter made for it",
       printable_path(drafter.path()), what, own, printable_path(target.checkpoint.path()), targets);
}

Model borrowing_from(const Model& target, const Checkpoint& checkpoint, const Reader& reader, std::string family) {
  return {.checkpoint = checkpoint,
          .family = std::move(family),
          .hidden = target.hidden,
          .vocabulary = target.vocabulary,
          .trained_context = target.trained_context,
          .epsilon = read_epsilon(reader),
          .embedding_scale = target.embedding_scale,
          .logit_cap = target.logit_cap,
          .feature_taps = FeatureTaps()};
}

// A matrix over several concatenated inputs, as a matrix for each. They lie in the storage of `features`.
std::vector<Linear> cut_by_columns(const Reader& reader, const TensorView& whole, int columns, FeatureTaps& features) {
  if (columns % type_info(whole.type).block_values != 0) reader.refuse("its blocks of weights span two inputs");
  if (whole.awq != nullptr) reader.refuse("a drafter's projection of its target cannot be AWQ");
  const auto storage = std::make_shared<std::vector<std::byte>>(whole.bytes());
  std::vector<Linear> parts;
  std::byte* next = storage->data();
  for (int i = 0; i < whole.columns / columns; ++i) {
    const TensorView part{whole.type, whole.rows, columns, next};
    for (int row = 0; row < whole.rows; ++row)
      next = std::copy_n(whole.row(row) + i * part.row_bytes(), part.row_bytes(), next);
    parts.push_back({{{part}}});
  }
  features.storage = storage;
  return parts;
}

// The last two parts of what goes into a layer's attention.
Linear keys_and_values_of(const Reader& reader, const Layer& layer) {
  const std::vector<TensorView>& parts = layer.mixer_in.source.parts;
  if (parts.size() != 3) reader.refuse("a drafter needs matrices of its own for queries, keys and values, not fused");
  const std::vector<float>& bias = layer.mixer_in.bias.values;
  return {{{parts[1], parts[2]}}, {{bias.begin() + (bias.empty() ? 0 : parts[0].rows), bias.end()}}};
}

Model read_head(const Checkpoint& checkpoint, const Model& target) {
  const Reader reader = Reader(checkpoint).under("mtp.");
  const int blocks = reader.find_count({"block_count", ""}).value_or(0);
  const Reader block =
      reader.layer(blocks - std::min(blocks, reader.find_count({"nextn_predict_layers", ""}).value_or(0)));
  const Reader& extras = reader.is_gguf() ? block : reader;
  if (!extras.has_tensor({"nextn.eh_proj.weight", "fc.weight"}))
    fail("{} has no multi-token-prediction head; choose another --draft, such as lookup",
         printable_path(checkpoint.path()));
  const int hidden = target.hidden;
  expect_same(checkpoint, target, "hidden size", reader.positive_count(kHidden), hidden);

  Model model = borrowing_from(target, checkpoint, reader, "mtp");
  const Layer& layer = model.layers.emplace_back(read_family_layer(block, hidden));
  if (!std::holds_alternative<AttentionMixer>(layer.mixer)) reader.refuse("its prediction head has no attention");
  model.output_norm = extras.norm({"nextn.shared_head_norm", "norm"}, hidden, true);
  FeatureTaps& features = *model.feature_taps;
  const TensorView joint = extras.linear(2 * hidden, {{{"nextn.eh_proj", "fc"}, hidden}}).source.parts.front();
  std::vector<Linear> halves = cut_by_columns(reader, joint, hidden, features);
  features.taps.push_back({static_cast<int>(target.layers.size()) - 1, std::move(halves[1])});
  features.method =
      NextTokenPrediction{.tap_norm = extras.norm({"nextn.hnorm", "pre_fc_norm_hidden"}, hidden, true),
                          .token_norm = extras.norm({"nextn.enorm", "pre_fc_norm_embedding"}, hidden, true),
                          .token_projection = std::move(halves[0])};
  features.feature_norm.values = layer.mixer_norm.values;
  features.keys_and_values.push_back(keys_and_values_of(block, layer));
  return model;
}

// Files spell a DFlash drafter in several ways, and converters have left mistakes in them.
class DflashReader {
 public:
  DflashReader(const Checkpoint& checkpoint, const Model& target, const DrafterRepairs& repairs)
      : checkpoint_(checkpoint), target_(target), repairs_(repairs), file_(Reader(checkpoint).under("")) {}

  Model read() const {
    const int hidden = target_.hidden;
    const TensorView& fc = file_.tensor({first_found({"dflash.fc", "dflash_fc", "fc"}) + ".weight", "fc.weight"});
    expect_same(checkpoint_, target_, "hidden size", fc.rows, hidden);
    if (const auto vocabulary = file_.find_count({"vocab_size", "vocab_size"}))
      expect_same(checkpoint_, target_, "vocabulary", *vocabulary, target_.vocabulary);
    if (fc.columns % hidden != 0) file_.refuse("fc is not as wide as a whole number of captures");
    if (file_.has_tensor({"dflash.aux_hidden_norm.0.weight", "aux_hidden_norms.0.weight"}) ||
        file_.has_tensor({"blk.0.attn_gate.weight", "layers.0.self_attn.g_proj.weight"}))
      file_.refuse("DFlash drafters with gated attention or normed captures are not supported");

    Model model = borrowing_from(target_, checkpoint_, file_, "dflash");
    FeatureTaps& features = *model.feature_taps;
    const std::vector<int> layers = captured_layers(fc.columns / hidden);
    for (Linear& part : cut_by_columns(file_, fc, hidden, features))
      features.taps.push_back({layers[features.taps.size()], std::move(part)});
    std::ranges::stable_sort(features.taps, {}, &FeatureTaps::Tap::layer);
    features.feature_norm = file_.norm(
        {first_found({"dflash.hidden_norm", "dflash_hidden_norm", "enc.output_norm"}), "hidden_norm"}, hidden);
    const double rows = std::clamp(setting("block_size").value_or(16), 2.0, double{kMaxDraftDepth});
    features.method = BlockFilling{.rows = static_cast<int>(rows), .mask = mask_token()};
    model.embedding_scale *= static_cast<float>(setting("input_embedding_scale").value_or(1));
    model.output_norm = file_.norm({"output_norm", "norm"}, hidden);
    for (float& weight : model.output_norm.values)
      weight *= static_cast<float>(setting("output_multiplier").value_or(1));
    read_layers(model);
    refuse_unread_tensors();
    return model;
  }

 private:
  // A later kind of drafter may pass for DFlash, and would draft badly without its other parts.
  void refuse_unread_tensors() const {
    constexpr std::array<std::string_view, 4> kCopiesOfTarget = {"token_embd.weight", "output.weight",
                                                                 "embed_tokens.weight", "lm_head.weight"};
    for (const std::string& name : file_.unread_tensors()) {
      if (std::ranges::count(kCopiesOfTarget, name) == 0)
        file_.refuse(fmt::format("a DFlash drafter has no tensor {}, so this is a kind that is not supported", name));
    }
  }

  std::string first_found(std::initializer_list<std::string> modules) const {
    const auto* found = std::ranges::find_if(
        modules, [&](const std::string& name) { return checkpoint_.tensors().contains(name + ".weight"); });
    return found != modules.end() ? *found : *modules.begin();
  }

  // The drafter's own section comes first.
  std::optional<double> setting(const std::string& key) const {
    const std::optional<double> nested = file_.find_number({"dflash." + key, "dflash_config." + key});
    return nested ? nested : file_.find_number({key, key});
  }

  Token mask_token() const {
    std::optional<double> mask = setting("mask_token_id");
    const json in_tokenizer = checkpoint_.metadata().value("tokenizer.ggml.mask_token_id", json());
    if (!mask && in_tokenizer.is_number()) mask = in_tokenizer.get<double>();
    if (!mask) file_.refuse("it names no mask token");
    if (*mask < 0 || *mask >= target_.vocabulary) {
      fail(
          "the drafter {} is for another model: its mask token is {}, and the vocabulary of {} is {}; choose a drafter "
          "made for it",
          printable_path(checkpoint_.path()), *mask, printable_path(target_.checkpoint.path()), target_.vocabulary);
    }
    return static_cast<Token>(*mask);
  }

  // Their number comes from the width of fc, since dflash.n_target_layers is not always that.
  std::vector<int> captured_layers(int count) const {
    const auto depth = static_cast<int>(target_.layers.size());
    if (const auto stated = file_.find_count({"", "num_target_layers"}))
      expect_same(checkpoint_, target_, "number of target layers", *stated, depth);
    std::vector<int> layers = file_.find_counts({"dflash.target_layer_ids", "dflash_config.target_layer_ids"});
    if (layers.empty()) layers = file_.find_counts({"target_layers", "target_layer_ids"});
    if (file_.architecture() == "dflash") {
      for (int& layer : layers) --layer;  // llama.cpp names the layer that the stream enters
    }
    if (layers.empty()) {
      for (int i = 0; i < count; ++i)
        layers.push_back(count == 1 ? depth / 2 : static_cast<int>(std::lrint(1 + i * (depth - 4.0) / (count - 1))));
    }
    if (std::ssize(layers) != count)
      file_.refuse(fmt::format("it names {} captures and has weights for {}", layers.size(), count));
    if (std::ranges::min(layers) < 0) file_.refuse("it captures a layer before the first");
    expect_same(checkpoint_, target_, "number of target layers", std::max(std::ranges::max(layers) + 1, depth), depth);
    return layers;
  }

  // Converters wrote 1e6 wherever they missed the nested key, and Qwen3.6 drafters have their target's base.
  std::optional<double> repaired_rope_base() const {
    constexpr Name kBase{"rope.freq_base", ""};
    constexpr double kConverterDefault = 1e6;
    constexpr double kQwen36 = 1e7;
    if (repairs_.rope_base || !file_.is_gguf() || file_.architecture() == "dflash" || target_.family != "qwen35" ||
        file_.find_number(kBase) != kConverterDefault)
      return repairs_.rope_base;
    log_warning(
        "the drafter's RoPE base of 1e6 is a converter's default, so 1e7 is used; --draft-rope-base 1e6 keeps it");
    return kQwen36;
  }

  // Shapes outrank the metadata, on which one converter stamped the same sizes for all drafters.
  Reader repaired() const {
    json settings;
    settings[file_.setting_name({"feed_forward_length", "intermediate_size"})] =
        file_.layer(0).weight({"ffn_up", "mlp.up_proj"}).rows;
    if (const std::optional<double> base = repaired_rope_base()) {
      settings[file_.setting_name({"rope.freq_base", "rope_theta"})] = *base;
      settings["rope_parameters"]["rope_theta"] = *base;
    }
    return file_.with_settings(settings);
  }

  void read_layers(Model& model) const {
    const Reader reader = repaired();
    const auto exists = [&](int index) { return reader.layer(index).has_module(kMixerNorm); };
    for (int index = 0; index == 0 || exists(index); ++index) {
      const Reader own = reader.layer(index);
      const bool slides = own.find_count({"attention.sliding_window_pattern", ""}) == 1 ||
                          own.find_text({"", "layer_types"}) == "sliding_attention";
      int window = slides ? own.find_count({"attention.sliding_window", "sliding_window"}).value_or(0) : 0;
      if (repairs_.window > 0) window = exists(index + 1) ? repairs_.window : 0;
      Layer& layer = model.layers.emplace_back(
          read_dense_layer(own, model.hidden, {.head_norms = true, .window = window, .sized_by_tensors = true}));
      std::get<AttentionMixer>(layer.mixer).sees_block = window == 0 || setting("is_causal") == 0;
      model.feature_taps->keys_and_values.push_back(keys_and_values_of(own, layer));
    }
  }

  const Checkpoint& checkpoint_;
  const Model& target_;
  const DrafterRepairs& repairs_;
  Reader file_;
};

Model read_any(const Checkpoint& checkpoint, const Model& target, const DrafterRepairs& repairs) {
  const Reader reader(checkpoint);
  const json classes = checkpoint.metadata().value("architectures", json());
  const std::string name = classes.is_array() && !classes.empty() && classes[0].is_string()
                               ? classes[0].get<std::string>()
                               : reader.architecture();
  if (name == "DFlashDraftModel" || std::ranges::count(kDflashArchitectures, name) > 0)
    return DflashReader(checkpoint, target, repairs).read();
  if (checkpoint.tensors().contains("fc.weight") || name.find("flash") != std::string::npos ||
      name.find("Flash") != std::string::npos) {
    fail(
        "the drafter architecture '{}' is not supported; choose a DFlash drafter, an ordinary small model, mtp or "
        "lookup",
        printable(name));
  }
  if (reader.is_gguf() && !reader.has_tensor({"blk.0.attn_norm.weight", ""})) return read_head(checkpoint, target);

  Model model = read_model(checkpoint, {});
  model.rings &= target.stateful();
  if (model.stateful() && !target.stateful()) {
    fail(
        "the drafter {} has recurrent layers and {} has none, so it could not follow its cache; choose a drafter "
        "without them",
        printable_path(checkpoint.path()), printable_path(target.checkpoint.path()));
  }
  return model;
}

}  // namespace

Model read_drafter(const Checkpoint& checkpoint, const Model& target, const KvFormat& format,
                   const DrafterRepairs& repairs) {
  Model model = read_any(checkpoint, target, repairs);
  apply_format(format, model);
  return model;
}

Model read_prediction_head(const Model& target, const KvFormat& format) {
  Model model = read_head(target.checkpoint, target);
  apply_format(format, model);
  return model;
}

}  // namespace tidepool

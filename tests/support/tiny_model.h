#pragma once

#include <cmath>
#include <deque>
#include <numbers>
#include <vector>

#include "device/testing/random_tensor.h"
#include "model/model.h"

namespace tidepool::testing {

// A random model whose layers all differ: in kind, heads, head size, window and KV type. It must outlive its copies.
class TinyModel {
 public:
  static constexpr int kHidden = 64;
  static constexpr int kVocabulary = 256;

  explicit TinyModel(bool recurrent = true) : recurrent_(recurrent) {}

  Model make(uint64_t seed = 1) {
    noise_ = Noise(seed);
    Model model{
        .family = "tiny", .hidden = kHidden, .vocabulary = kVocabulary, .trained_context = 8192, .epsilon = 1e-6F};
    model.embedding = linear(kHidden, {kVocabulary});
    model.layers.push_back(attention({4, 2, 64, 0, KvType::q8_0, KvType::q8_0, 2}, false));
    if (recurrent_) model.layers.push_back(delta());
    model.layers.push_back(attention({1, 1, 128, 100, KvType::f16, KvType::q8_0}, false));
    model.layers.push_back(attention({3, 1, 64, 0, KvType::q8_0, KvType::f16}, true));
    model.rings = recurrent_;
    model.output_norm = norm(kHidden);
    model.head = linear(kHidden, {kVocabulary});
    return model;
  }

  // One layer with one head of 96, which is padded to 128. The seed changes only the values' projection.
  Model make_narrow(uint64_t values_seed) {
    constexpr int kHead = 96;
    Model model = make();
    model.rings = false;
    model.layers.resize(1);
    Layer& layer = model.layers.front() = attention({1, 1, 128}, false);
    std::get<AttentionMixer>(layer.mixer).narrow_head = kHead;
    layer.mixer_in = linear(kHidden, {kHead, kHead});
    layer.mixer_out = linear(kHead, {kHidden});
    layer.mixer_in.source.parts.push_back(tensors_.emplace_back(TensorType::q8_0, kHead, kHidden, values_seed).view());
    return model;
  }

  // A block drafter, or without a block a prediction head.
  Model make_tapping(const Model& target, int block_rows) {
    Model model{.family = "tiny", .hidden = kHidden, .vocabulary = kVocabulary, .epsilon = 1e-6F};
    model.output_norm = norm(kHidden);
    FeatureTaps& features = model.feature_taps.emplace(FeatureTaps{.feature_norm = norm(kHidden)});
    features.method = NextTokenPrediction{norm(kHidden), norm(kHidden), linear(kHidden, {kHidden})};
    if (block_rows > 0) {
      features.method = BlockFilling{.rows = block_rows, .mask = 9};
      features.taps.push_back({0, linear(kHidden, {kHidden})});
    }
    features.taps.push_back({static_cast<int>(target.layers.size()) - 1, linear(kHidden, {kHidden})});
    for (const int window : {40, 0}) {
      if (window > 0 && block_rows == 0) continue;
      Layer& layer = model.layers.emplace_back(attention({2, 1, 64, window}, false));
      std::get<AttentionMixer>(layer.mixer).sees_block = window == 0 && block_rows > 0;
      features.keys_and_values.push_back(linear(kHidden, {64, 64}));
    }
    return model;
  }

  static std::vector<Token> tokens(int count, uint64_t seed) {
    Noise noise(seed);
    std::vector<Token> result(count);
    for (Token& token : result) token = static_cast<Token>(noise.bits() % kVocabulary);
    return result;
  }

 private:
  Constants<float> norm(int size) { return {noise_.bells(size, 0.1F, 1)}; }

  Linear linear(int inputs, std::initializer_list<int> parts, bool gated = false) {
    Linear result{.source = {.gated = gated}};
    for (const int rows : parts)
      result.source.parts.push_back(tensors_.emplace_back(TensorType::q8_0, rows, inputs, noise_.bits()).view());
    return result;
  }

  Layer around(Mixer mixer, int projected, int mixed) {
    return {norm(kHidden), linear(kHidden, {projected}),    std::move(mixer),     linear(mixed, {kHidden}),
            norm(kHidden), linear(kHidden, {96, 96}, true), linear(96, {kHidden})};
  }

  // Sharper than usual, so that a wrong or missing page shows in the logits.
  Layer attention(const AttentionShape& shape, bool gated) {
    AttentionMixer mixer{shape, gated, 2 / std::sqrt(static_cast<float>(shape.head_size))};
    for (int j = 0; j < 16; ++j) mixer.rope.turns.values.push_back(std::pow(1e4, -j / 16.0) / (2 * std::numbers::pi));
    return around(std::move(mixer), Projections{nullptr, gated}.row_size(shape), shape.heads * shape.head_size);
  }

  Layer delta() {
    const DeltaShape shape{1, 2};
    DeltaMixer mixer{shape,
                     {noise_.bells(static_cast<size_t>(shape.channels()) * DeltaShape::kConvWidth, 0.5F)},
                     {{-0.02F, -1}},
                     {{0, -1}},
                     norm(DeltaShape::kHeadSize)};
    return around(std::move(mixer), shape.row_size(), shape.outputs());
  }

  bool recurrent_;
  Noise noise_{1};
  std::deque<RandomTensor> tensors_;
};

}  // namespace tidepool::testing

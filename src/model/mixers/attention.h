#pragma once

#include <cmath>
#include <optional>
#include <string>

#include "model/weights.h"

namespace tidepool {

struct RopeSpec {
  Constants<double> turns;  // [rotated dimensions / 2]: revolutions per position
  bool adjacent = false;    // pairs are (2j, 2j + 1)
  float magnitude = 1;

  Rope with_magnitude(float factor) const {
    return {.turns = turns.data(),
            .dimensions = 2 * static_cast<int>(turns.values.size()),
            .adjacent = adjacent,
            .magnitude = factor};
  }
};

// Softmax attention with grouped queries. AttentionLayers runs it.
struct AttentionMixer {
  AttentionShape shape;
  bool gated = false;  // each query head comes with a sigmoid gate for its result
  float score_scale = 1;
  RopeSpec rope;
  Constants<float> query_norm;
  Constants<float> key_norm;
  Constants<float> key_offset;  // [kv_heads][head_size]: taken from every key after RoPE, which changes no softmax
  bool sees_block = false;      // in a bidirectional step, a row sees the later ones too
  bool norms_values = false;
  std::optional<int> narrow_head;  // the size of the projections' heads, which zeros fill up to the shape's
  std::optional<int> kv_layer;     // it has no keys and values, and attends to those of this earlier layer
  Linear output_gate;  // if present, each head's result, or each of its values, is multiplied by softplus(this)
  // What the projections' keys and values are multiplied by before they are stored; see choose_kv_scales().
  float key_scale = 1;
  float value_scale = 1;
  int named_index_bits = 1;  // in the names of disk entries, which keep the form that version 1 gave them

  std::string summary() const;

  static void describe(auto& self, auto& to) {
    auto& [shape, gated, score_scale, rope, query_norm, key_norm, key_offset, sees_block, norms_values, narrow_head,
           kv_layer, output_gate, key_scale, value_scale, named_index_bits] = self;
    auto& [heads, kv_heads, head_size, window, key_type, value_type, index_bits, score_cap] = shape;
    auto& [turns, adjacent, magnitude] = rope;
    to.weights(turns, query_norm, key_norm, key_offset);
    to.optional_weights(output_gate);
    to.settings(heads, kv_heads, head_size, window, key_type, value_type);
    to.index_settings(named_index_bits);
    to.settings(gated, score_scale, adjacent, magnitude);
    to.optional_settings(score_cap, norms_values, kv_layer ? *kv_layer + 1 : 0);
    to.optional_settings(std::log2(key_scale), std::log2(value_scale));
    to.implied(sees_block, narrow_head, index_bits);
  }
};

}  // namespace tidepool

#pragma once

#include <optional>
#include <variant>

#include "model/description.h"
#include "model/mixers/attention.h"
#include "model/mixers/delta.h"

namespace tidepool {

// What carries information between a sequence's tokens.
using Mixer = std::variant<AttentionMixer, DeltaMixer>;

struct Mixture {
  Linear router;
  ExpertWeights experts;
  Constants<float> biases;  // [experts]: added to sigmoid scores, for the choice alone
  Constants<float> scales;  // [experts]: they multiply the chosen experts' weights
  float logit_cap = 0;

  // Where the layer has a dense block too, the two results are normed and added.
  Constants<float> router_norm;
  Constants<float> input_norm;
  Constants<float> output_norm;
  Constants<float> dense_output_norm;

  Routing& routing() { return experts.source.routing; }
  const Routing& routing() const { return experts.source.routing; }

  static void describe(auto& self, auto& to) {
    auto& [router, experts, biases, scales, logit_cap, router_norm, input_norm, output_norm, dense_output_norm] = self;
    auto& [count, used, normalized, shared, sigmoid] = experts.source.routing;
    to.weights(router, experts);
    to.optional_weights(biases, scales, router_norm, input_norm, output_norm, dense_output_norm);
    to.settings(used, normalized);
    to.optional_settings(sigmoid, logit_cap);
    to.implied(count, shared);
  }
};

// Gemma's, for what each block adds to the residual stream.
struct OutputNorms {
  Constants<float> mixer;
  Constants<float> ffn;
  float scale = 1;  // of the whole stream, as it leaves the layer
};

// A third block: x += norm(out(gelu(gate(x)) * this layer's part of the token's TokenInputs))
struct TokenGate {
  Linear gate;
  Linear out;
  Constants<float> norm;

  static void describe(auto& self, auto& to) {
    auto& [gate, out, norm] = self;
    to.weights(gate, out, norm);
  }
};

// x += mixer_out(mixer(mixer_in(norm(x))));  x += down(gate_up(norm(x)))
struct Layer {
  Constants<float> mixer_norm;
  Linear mixer_in;
  Mixer mixer;
  Linear mixer_out;
  Constants<float> ffn_norm;
  Linear gate_up;  // if it is not gated, its activation is applied to all its outputs
  Linear down;
  std::optional<Mixture> mixture;  // in place of those two, or beside them

  // What only some families have.
  std::optional<OutputNorms> output_norms;
  std::optional<TokenGate> token_gate;
  Constants<float> mixer_norm_bias;  // which makes that norm a LayerNorm, like the next
  Constants<float> ffn_norm_bias;
  bool parallel = false;  // the feed-forward block reads what the mixer's LayerNorm gave

  const AttentionMixer* attention() const { return std::get_if<AttentionMixer>(&mixer); }

  static void describe(auto& self, auto& to) {
    auto& [mixer_norm, mixer_in, mixer, mixer_out, ffn_norm, gate_up, down, mixture, output_norms, token_gate,
           mixer_norm_bias, ffn_norm_bias, parallel] = self;
    to.weights(mixer_norm, mixer_in, mixer_out, ffn_norm);
    to.optional_weights(gate_up, down, mixer_norm_bias, ffn_norm_bias);
    if (mixture) tidepool::describe(*mixture, to);
    if (output_norms) to.settings(output_norms->scale);
    std::visit([&to](auto& kind) { tidepool::describe(kind, to); }, mixer);
    if (output_norms) {
      auto& [after_mixer, after_ffn, scale] = *output_norms;
      to.weights(after_mixer, after_ffn);
    }
    if (token_gate) tidepool::describe(*token_gate, to);
    to.implied(parallel);
  }
};

}  // namespace tidepool

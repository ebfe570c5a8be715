#pragma once

#include <string>

#include "model/weights.h"

namespace tidepool {

// Gated DeltaNet, whose formula stands at DeltaArgs. DeltaLayers runs it.
struct DeltaMixer {
  DeltaShape shape;
  Constants<float> conv;
  Constants<float> decay;
  Constants<float> dt_bias;
  Constants<float> norm;

  std::string summary() const;

  static void describe(auto& self, auto& to) {
    auto& [shape, conv, decay, dt_bias, norm] = self;
    auto& [key_heads, value_heads, tiled] = shape;
    to.weights(conv, decay, dt_bias, norm);
    to.settings(key_heads, value_heads, tiled);
  }
};

}  // namespace tidepool

#pragma once

#include <memory>
#include <variant>
#include <vector>

#include "model/description.h"

namespace tidepool {

// DFlash: one pass fills in all masked rows of a block.
struct BlockFilling {
  int rows = 0;
  Token mask = 0;

  static void describe(auto& self, auto& to) {
    auto& [rows, mask] = self;
    to.implied(rows, mask);
  }
};

// A multi-token-prediction head goes token by token. Its one tap is of the token before, under the target's final norm
// and then `tap_norm`, and the token's own embedding joins it.
struct NextTokenPrediction {
  Constants<float> tap_norm;
  Constants<float> token_norm;
  Linear token_projection;

  static void describe(auto& self, auto& to) {
    auto& [tap_norm, token_norm, token_projection] = self;
    to.weights(tap_norm, token_norm, token_projection);
  }
};

// How a drafter reads its target, whose embedding and output matrix it borrows. A token's features are the sum of
// projections of the target's residual stream; all of the drafter's layers make their keys and values from those.
struct FeatureTaps {
  struct Tap {
    int layer;  // the stream as it leaves this one of the target's
    Linear projection;
  };

  std::vector<Tap> taps;                // in order of layer
  std::vector<Linear> keys_and_values;  // per layer of the drafter
  Constants<float> feature_norm;
  std::shared_ptr<const void> storage;  // of the projections, which are cut from one matrix
  std::variant<BlockFilling, NextTokenPrediction> method;

  static void describe(auto& self, auto& to) {
    auto& [taps, keys_and_values, feature_norm, storage, method] = self;
    for (auto& [layer, projection] : taps) {
      to.weights(projection);
      to.settings(layer);
    }
    for (auto& linear : keys_and_values) to.weights(linear);
    to.weights(feature_norm);
    std::visit([&to](auto& kind) { tidepool::describe(kind, to); }, method);
    to.implied(storage);
  }
};

}  // namespace tidepool

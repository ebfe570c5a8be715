#pragma once

#include <span>

#include "device/dense_ops.h"

// Arguments of the op that stands in for a feed-forward block in a mixture of experts.
namespace tidepool {

// A row takes the `used` experts with the largest logits, the lowest among equals, weighted by a softmax: over those
// if `normalized`, and otherwise over all. A shared expert comes last, and every row takes it with weight
// sigmoid(logit).
struct Routing {
  int experts = 0;
  int used = 0;
  bool normalized = true;
  bool shared = false;

  constexpr int logits() const { return experts + (shared ? 1 : 0); }
};

struct ExpertMatrices {
  const Matrix* gate_up;
  const Matrix* down;
};

// residual += the weighted sum of down(gate_up(norm(residual))) over each row's experts.
struct ExpertsArgs {
  Routing routing;
  std::span<const ExpertMatrices> experts;  // on the host; one for each logit
  const float* logits = nullptr;            // [rows][routing.logits()]
  int rows = 0;
  const float* norm = nullptr;
  float epsilon = 0;
  float* residual = nullptr;  // [rows][hidden]
};

// For sizing a workspace.
struct ExpertsShape {
  int hidden = 0;
  int width = 0;  // of the widest
};

}  // namespace tidepool

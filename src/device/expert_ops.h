#pragma once

#include <span>

#include "device/dense_ops.h"

// Arguments of the op that stands in for a feed-forward block in a mixture of experts.
namespace tidepool {

// An expert that every row takes. It comes last.
enum class SharedExpert : uint8_t {
  none,
  gated,  // with weight sigmoid(a logit of its own)
  whole,
};

// An expert's score is exp(logit), or sigmoid(logit). A row takes the `used` ones that score highest, the lowest among
// equals. Each has the weight of its share of the scores: of those experts if `normalized`, and otherwise of all.
struct Routing {
  int experts = 0;
  int used = 0;
  bool normalized = true;
  SharedExpert shared = SharedExpert::none;
  bool sigmoid = false;

  constexpr int logits() const { return experts + (shared == SharedExpert::gated ? 1 : 0); }
  constexpr int all_experts() const { return experts + (shared != SharedExpert::none ? 1 : 0); }
};

struct ExpertMatrices {
  const Matrix* gate_up;
  const Matrix* down;
};

// out += the weighted sum of down(gate_up(norm(in))) over each row's experts.
struct ExpertsArgs {
  Routing routing;
  std::span<const ExpertMatrices> experts;  // [routing.all_experts()], on the host
  const float* logits = nullptr;            // [rows][routing.logits()]
  const float* biases = nullptr;            // [routing.experts] or null: added to sigmoid scores, for the choice alone
  const float* scales = nullptr;            // the same shape: they multiply the weights
  const float* in = nullptr;                // [rows][hidden]
  int rows = 0;
  const float* norm = nullptr;
  float epsilon = 0;
  float* out = nullptr;  // the same shape; it may be `in`
};

// For sizing a workspace.
struct ExpertsShape {
  int hidden = 0;
  int width = 0;  // of the widest
};

}  // namespace tidepool

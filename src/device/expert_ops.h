#pragma once

#include <algorithm>
#include <span>
#include <vector>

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

struct ExpertSource {
  MatrixSource gate_up;
  MatrixSource down;

  int width() const { return down.inputs(); }
  size_t bytes() const { return gate_up.bytes() + down.bytes(); }
};

// A layer's experts.
struct ExpertsSource {
  Routing routing;
  std::vector<ExpertSource> each;  // [routing.all_experts()]; all but a shared one have one shape

  int hidden() const { return each.front().down.outputs(); }
  int widest() const { return std::max(each.front().width(), each.back().width()); }
};

// A GPU may have slots for only some of the routed experts. It then keeps them all in pinned memory, and copies those
// that a step misses. A miss takes the slot of the expert with the least heat, among those not used of late.
struct ExpertSlots {
  int count = 0;                // 0 for all
  std::span<const float> heat;  // [experts] or empty: the most used are there from the start

  bool hold_all(const Routing& routing) const { return count == 0 || count >= routing.experts; }
};

struct ExpertUse {
  static constexpr float kHalfLifeRows = 65536;

  std::vector<float> heat;  // [routing.experts]: the rows that took each, which fade
  uint64_t chosen = 0;      // each expert counts once in a step
  uint64_t missed = 0;
};

// An ExpertsSource in one device's own layout.
class Experts {
 public:
  virtual ~Experts() = default;

  // Empty if the device holds them all. It waits for the device.
  virtual ExpertUse read_use() const { return {}; }
};

// out += the weighted sum of down(gate_up(norm(in))) over each row's experts.
struct ExpertsArgs {
  const Experts* experts = nullptr;
  const float* logits = nullptr;  // [rows][routing.logits()]
  const float* biases = nullptr;  // [routing.experts] or null: added to sigmoid scores, for the choice alone
  const float* scales = nullptr;  // the same shape: they multiply the weights
  const float* in = nullptr;      // [rows][hidden]
  int rows = 0;
  const float* norm = nullptr;
  float epsilon = 0;
  float* out = nullptr;  // the same shape; it may be `in`
};

// For sizing a workspace.
struct ExpertsShape {
  const ExpertsSource* source;
  int slots = 0;
};

}  // namespace tidepool

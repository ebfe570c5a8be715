#pragma once

#include <chrono>
#include <cstdint>
#include <future>
#include <memory>
#include <vector>

#include "engine/request.h"

namespace tidepool {

// What may come next in a reply, and the constraint that says so, which has accepted the tokens before it.
struct Mask {
  std::shared_ptr<Constraint> constraint;
  std::vector<uint32_t> allowed;  // a bit for each token, or empty if any token may come

  bool allows(Token token) const { return allowed.empty() || (allowed[token / 32] >> token % 32 & 1) != 0; }
};

// Holds what the constraint threw, if it did. It is null for a row of a draft that the reply cannot reach.
using FutureMask = std::shared_future<std::shared_ptr<const Mask>>;

inline bool is_ready(const FutureMask& mask, std::chrono::microseconds patience = {}) {
  return mask.wait_for(patience) == std::future_status::ready;
}

}  // namespace tidepool

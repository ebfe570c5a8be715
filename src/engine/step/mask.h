#pragma once

#include <cstdint>
#include <future>
#include <memory>
#include <vector>

#include "base/future.h"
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

}  // namespace tidepool

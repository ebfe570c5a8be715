#include "base/assert.h"

#include <fmt/core.h>

#include <cstdlib>

namespace tidepool {

void broken_invariant(const char* condition, const char* file, int line) {
  fmt::print(stderr, "tidepool: internal error at {}:{}: {}\n", file, line, condition);
  std::abort();
}

}  // namespace tidepool

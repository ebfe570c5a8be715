#pragma once

namespace tidepool {

[[noreturn]] void broken_invariant(const char* condition, const char* file, int line);

}  // namespace tidepool

// Stops the process, in every build. For our own mistakes only: bad input throws Error.
#define TIDEPOOL_ASSERT(condition) ((condition) ? void() : ::tidepool::broken_invariant(#condition, __FILE__, __LINE__))

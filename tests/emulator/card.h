#pragma once

#include <cstddef>
#include <string_view>

namespace tidepool::emulator {

// Shared memory is that of the real card. In all else the two differ as much as they can, so that between them they
// take every path of the back end.
struct Card {
  std::string_view name;
  int capability;
  size_t shared_bytes;  // the most that one block may have, static and dynamic
  int sm_count;
  bool has_memory_pools;
  bool registers_host_memory;
  bool runs_backwards;  // from the last block, warp and lane, which shows races that the other order hides
};

// The one that TIDEPOOL_EMULATED_CARD names.
const Card& card();

}  // namespace tidepool::emulator

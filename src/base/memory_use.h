#pragma once

#include <cstddef>

namespace tidepool {

// All but the last two are on the device.
struct MemoryUse {
  size_t weights_bytes = 0;
  size_t pool_bytes = 0;     // keys and values
  size_t index_bytes = 0;    // key codes, and the tables that locate pages
  size_t state_bytes = 0;    // of recurrent and sliding-window layers
  size_t scratch_bytes = 0;  // activations, staging, and the chunks being written
  size_t host_bytes = 0;     // chunks and saved states in host memory, at the most
  size_t host_weights_bytes = 0;

  size_t device_bytes() const { return weights_bytes + pool_bytes + index_bytes + state_bytes + scratch_bytes; }
  MemoryUse& operator+=(const MemoryUse& more) {
    weights_bytes += more.weights_bytes;
    pool_bytes += more.pool_bytes;
    index_bytes += more.index_bytes;
    state_bytes += more.state_bytes;
    scratch_bytes += more.scratch_bytes;
    host_bytes += more.host_bytes;
    host_weights_bytes += more.host_weights_bytes;
    return *this;
  }
};

}  // namespace tidepool

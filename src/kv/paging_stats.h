#pragma once

#include <cstdint>

namespace tidepool {

// Running totals. A page is kPageTokens tokens of one KV head of one layer.
struct PagingStats {
  uint64_t pages_chosen = 0;  // by generated rows
  uint64_t pages_in = 0;      // of those, read from the host
  uint64_t pages_out = 0;     // written to the host

  PagingStats& operator+=(const PagingStats& other) {
    return *this = {pages_chosen + other.pages_chosen, pages_in + other.pages_in, pages_out + other.pages_out};
  }
  PagingStats operator-(const PagingStats& other) const {
    return {pages_chosen - other.pages_chosen, pages_in - other.pages_in, pages_out - other.pages_out};
  }
  double miss_share() const {
    return pages_chosen == 0 ? 0 : static_cast<double>(pages_in) / static_cast<double>(pages_chosen);
  }
};

}  // namespace tidepool

#pragma once

#include <cstdint>

namespace tidepool {

// Running totals. A page is kPageTokens tokens of one KV head of one layer.
struct PagingStats {
  uint64_t pages_chosen = 0;    // by generated rows
  uint64_t pages_in = 0;        // of those, read from the host
  uint64_t pages_out = 0;       // of the chunks written to the host
  uint64_t blocks_visible = 0;  // under sparse prefill: pairs of a query block and a chunk
  uint64_t blocks_kept = 0;
  uint64_t experts_chosen = 0;  // each counts once in a step
  uint64_t experts_in = 0;

  PagingStats& operator+=(const PagingStats& other) {
    return *this = {pages_chosen + other.pages_chosen, pages_in + other.pages_in,
                    pages_out + other.pages_out,       blocks_visible + other.blocks_visible,
                    blocks_kept + other.blocks_kept,   experts_chosen + other.experts_chosen,
                    experts_in + other.experts_in};
  }
  PagingStats operator-(const PagingStats& other) const {
    return {pages_chosen - other.pages_chosen, pages_in - other.pages_in,
            pages_out - other.pages_out,       blocks_visible - other.blocks_visible,
            blocks_kept - other.blocks_kept,   experts_chosen - other.experts_chosen,
            experts_in - other.experts_in};
  }
  double miss_share() const {
    return pages_chosen == 0 ? 0 : static_cast<double>(pages_in) / static_cast<double>(pages_chosen);
  }
  double expert_miss_share() const {
    return experts_chosen == 0 ? 0 : static_cast<double>(experts_in) / static_cast<double>(experts_chosen);
  }
  // Of the prompt rows that were not read exactly.
  double block_density() const {
    return blocks_visible == 0 ? 1 : static_cast<double>(blocks_kept) / static_cast<double>(blocks_visible);
  }
};

}  // namespace tidepool

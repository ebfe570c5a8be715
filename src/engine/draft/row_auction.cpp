#include "engine/draft/row_auction.h"

#include <algorithm>
#include <optional>

#include "engine/draft/buckets.h"

namespace tidepool {
namespace {

std::optional<size_t> best_bidder(std::span<const RowBid> bids, std::span<const int> widths) {
  std::optional<size_t> best;
  for (size_t i = 0; i < bids.size(); ++i) {
    if (widths[i] == std::ssize(bids[i].chances)) continue;
    if (!best ||
        bids[i].chances[widths[i]] * bids[*best].row_cost > bids[*best].chances[widths[*best]] * bids[i].row_cost)
      best = i;
  }
  return best;
}

}  // namespace

RowAuction::Result RowAuction::run(std::span<const RowBid> bids) const {
  const auto jobs = static_cast<int>(bids.size());
  Result best{.widths = std::vector<int>(jobs)};
  std::vector<int> widths(jobs);
  double tokens = jobs;
  double cost = plain_cost + entry_cost;
  for (int rows = 1; rows <= most_rows; ++rows) {
    const std::optional<size_t> next = best_bidder(bids, widths);
    if (!next) break;
    tokens += bids[*next].chances[widths[*next]++];
    cost += bids[*next].row_cost;
    const bool allowed = !keeps_to_buckets || rows == most_rows || std::ranges::binary_search(kRowBuckets, jobs + rows);
    if (const double gain = tokens / jobs * plain_cost / cost; allowed && gain >= best.gain) best = {widths, gain};
  }
  return best;
}

}  // namespace tidepool

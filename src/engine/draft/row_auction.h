#pragma once

#include <span>
#include <vector>

namespace tidepool {

// One job's candidates, which can be verified only in their order.
struct RowBid {
  std::span<const float> chances;  // that each is accepted
  double row_cost = 0;
};

// Costs are in any one unit of time.
struct RowAuction {
  double plain_cost = 0;  // of a step with one row for each bidder
  double entry_cost = 0;  // of having any candidates
  int most_rows = 0;      // for all candidates
  bool keeps_to_buckets = true;

  struct Result {
    std::vector<int> widths;  // per bid
    double gain = 1;          // expected tokens in a given time, against those of plain steps
  };

  // Gives rows to the candidates that promise most for their cost, for as long as that makes the step more fruitful.
  Result run(std::span<const RowBid> bids) const;
};

}  // namespace tidepool

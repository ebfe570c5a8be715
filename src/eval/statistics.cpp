#include "eval/statistics.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/assert.h"

#include "engine/sampling.h"

namespace tidepool::eval {
namespace {

double mean(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

}  // namespace

Estimate share_of(int successes, int trials) {
  constexpr double kZ = 1.96;
  const double share = static_cast<double>(successes) / trials;
  const double centre = (successes + kZ * kZ / 2) / (trials + kZ * kZ);
  const double reach = kZ * std::sqrt(trials * share * (1 - share) + kZ * kZ / 4) / (trials + kZ * kZ);
  return {share, std::clamp(centre - reach, 0.0, share), std::clamp(centre + reach, share, 1.0)};
}

Estimate mean_of_series(std::span<const double> values) {
  constexpr size_t kRuns = 16;
  constexpr double kStudent = 2.131;  // for 15 degrees of freedom
  TIDEPOOL_ASSERT(values.size() >= kRuns);
  const double overall = mean(values);
  double squares = 0;
  for (size_t run = 0; run < kRuns; ++run) {
    const size_t first = values.size() * run / kRuns;
    squares += std::pow(mean(values.subspan(first, values.size() * (run + 1) / kRuns - first)) - overall, 2);
  }
  const double reach = kStudent * std::sqrt(squares / (kRuns - 1) / kRuns);
  return {overall, std::max(0.0, overall - reach), overall + reach};
}

double kl_divergence(std::span<const float> reference, std::span<const float> other) {
  const double reference_total = log_sum_exp(reference);
  const double other_total = log_sum_exp(other);
  double divergence = 0;
  for (size_t i = 0; i < reference.size(); ++i) {
    const double log_p = reference[i] - reference_total;
    divergence += std::exp(log_p) * (log_p - (other[i] - other_total));
  }
  return std::max(0.0, divergence);
}

}  // namespace tidepool::eval

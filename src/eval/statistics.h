#pragma once

#include <span>

namespace tidepool::eval {

// With its 95 % confidence interval.
struct Estimate {
  double value = 0;
  double low = 0;
  double high = 0;
};

// Wilson's interval, which holds near 0 and 1. `trials` is positive.
Estimate share_of(int successes, int trials);

// For values that are not negative. Neighbours are correlated, so the interval comes from the means of 16 runs.
Estimate mean_of_series(std::span<const double> values);

// KL(reference || other), in nats, from logits.
double kl_divergence(std::span<const float> reference, std::span<const float> other);

}  // namespace tidepool::eval

#pragma once

#include <cstddef>

#include "plan/plan.h"

// How long a decode step of one row should take in a short context, by the bytes that it reads and the plan's rates.
namespace tidepool {

size_t weight_bytes_per_step(const Model& model);

// The two differ if experts stay on the host. A step may then miss none, or as many as if it chose them at random.
struct StepSeconds {
  double least = 0;
  double most = 0;
};

StepSeconds expected_step_seconds(const Model& model, const Plan& plan);

}  // namespace tidepool

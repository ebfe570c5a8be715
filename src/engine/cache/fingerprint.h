#pragma once

#include "base/digest.h"
#include "plan/plan.h"

namespace tidepool {

// Stands for every weight and setting that shapes the bytes of chunks and saved states. It reads all of the weights.
Digest fingerprint(const Model& model, const Plan& plan, size_t state_bytes);

}  // namespace tidepool

#pragma once

#include "model/block_ops.h"

namespace tidepool {

// Begins the residual stream of a batch, and its token inputs if the model has those.
void embed(const BlockOps& ops, const Batch& batch);

}  // namespace tidepool

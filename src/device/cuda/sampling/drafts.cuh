#pragma once

#include "device/cuda/runtime/context.cuh"
#include "device/draft_ops.h"

namespace tidepool::cuda {

void accept_rows(const Context& context, const AcceptRowsArgs& args);
void accept_delta(const Context& context, const AcceptDeltaArgs& args);
void parent_rows(const Context& context, const ParentRowsArgs& args);
void top_tokens(const Context& context, const TopTokensArgs& args);

}  // namespace tidepool::cuda

#pragma once

#include "device/cuda/runtime/context.cuh"
#include "device/reuse_ops.h"

namespace tidepool::cuda {

void index_keys(const Context& context, const IndexKeysArgs& args);
void summarize(const Context& context, const SummarizeArgs& args);
void score_chunks(const Context& context, const ScoreChunksArgs& args);
void read_rows(const Context& context, const ReadRowsArgs& args);
void weigh_tokens(const Context& context, const WeighArgs& args);

}  // namespace tidepool::cuda

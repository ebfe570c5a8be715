#include <algorithm>

#include "base/assert.h"
#include "device/cpu/dense_kernels.h"
#include "device/cpu/ops.h"

namespace tidepool::cpu {
namespace {

// The workspace holds the convolved rows, then each thread's branches.
size_t branch_floats(int generated_rows) { return std::min(generated_rows, kMaxDraftRows) * kStripFloats; }

size_t workspace_floats(const DeltaShape& shape, int rows, int generated_rows, int threads) {
  return static_cast<size_t>(rows) * shape.channels() + threads * branch_floats(generated_rows);
}

}  // namespace

size_t delta_workspace_bytes(const OpLimits& limits, int threads) {
  size_t floats = 0;
  for (const DeltaShape& shape : limits.delta)
    floats = std::max(floats, workspace_floats(shape, limits.rows, limits.generated_rows, threads));
  return floats * sizeof(float);
}

void gated_delta(Context& context, const DeltaArgs& args) {
  const DeltaShape& shape = args.shape;
  const Batch& batch = args.batch;
  TIDEPOOL_ASSERT(workspace_floats(shape, batch.row_count, batch.generated_rows, context.threads.size()) <=
                  context.workspace.bytes() / sizeof(float));
  auto* mixed = context.workspace.data<float>();
  float* branches = mixed + static_cast<size_t>(batch.row_count) * shape.channels();
  context.threads.for_each(shape.channels() / DeltaShape::kHeadSize, [&](int head, int /*thread*/) {
    TIDEPOOL_KERNEL(context.isa, convolve_head)(args, head, mixed);
  });
  const auto advance = TIDEPOOL_KERNEL(context.isa, advance_head);
  const int spans = batch.generated_spans + static_cast<int>(batch.prompts.size());
  context.threads.for_each(spans * shape.value_heads, [&](int task, int thread) {
    advance(args, batch.spans[task / shape.value_heads], task % shape.value_heads, mixed,
            branches + thread * branch_floats(batch.generated_rows));
  });
}

}  // namespace tidepool::cpu

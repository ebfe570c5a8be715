#include <algorithm>
#include <bit>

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
  for (int row = 0; row < batch.generated_rows && args.journal != nullptr; ++row)
    std::copy_n(args.in + static_cast<size_t>(row) * shape.row_size(), shape.channels(),
                args.journal + row * shape.journal_floats());
}

void accept_delta(Context& context, const AcceptDeltaArgs& args) {
  const DeltaShape& shape = args.shape;
  const size_t channels = shape.channels();
  for (const AcceptDeltaArgs::Layer& layer : args.layers) {
    context.threads.for_each(shape.value_heads, [&](int head, int /*thread*/) {
      TIDEPOOL_KERNEL(context.isa, accept_head)(args, layer, head);
    });
    float* latest =
        layer.state + args.path.span.sequence * shape.state_floats() + shape.outputs() * DeltaShape::kHeadSize;
    for (uint64_t left = args.path.rows; left != 0; left &= left - 1) {
      std::shift_right(latest, latest + (DeltaShape::kConvWidth - 1) * channels, static_cast<ptrdiff_t>(channels));
      std::copy_n(layer.journal + (args.path.span.first_row + std::countr_zero(left)) * shape.journal_floats(),
                  channels, latest);
    }
  }
}

}  // namespace tidepool::cpu

#include "device/cuda/recurrent/delta.cuh"

#include <algorithm>

#include "device/cuda/dense.cuh"
#include "device/cuda/recurrent/delta_decode.cuh"

// Which form of Gated DeltaNet runs each span.
namespace tidepool::cuda {
namespace {

// Grid: (value heads, spans). Without the loop, two blocks fit on a multiprocessor.
template <bool kOneRow>
__global__ void __maxnreg__(kOneRow ? 64 : 96) delta_decode_kernel(DeltaArgs args) {
  let_next_kernel_start();
  const Span span = args.batch.spans[blockIdx.y];
  if (span.kind == SpanKind::draft) return wait_for_earlier_kernels();
  recur_head<kOneRow>(args, span, blockIdx.x, [] { wait_for_earlier_kernels(); });
}

// Runs last, because heads that share a key head read the same past inputs.
__global__ void remember_inputs_kernel(DeltaArgs args) {
  begin_kernel();
  const Span span = args.batch.spans[blockIdx.y];
  if (span.kind == SpanKind::draft) return;
  const int channel = blockIdx.x * kDeltaHead + threadIdx.x;
  for (int i = max(span.rows - kDeltaHistory, 0); i < span.rows; ++i)
    past_inputs(args, span, span.start + i)[channel] = row_inputs(args, span.first_row + i)[channel];
}

}  // namespace

size_t delta_workspace_bytes(const OpLimits& limits) {
  size_t bytes = 0;
  for (const DeltaShape& shape : limits.delta)
    bytes = std::max(bytes, delta_prefill_workspace_bytes(shape, limits.rows));
  return bytes;
}

void gated_delta(const Context& context, const DeltaArgs& args) {
  const Batch& batch = args.batch;
  const int replies = batch.generated_spans - batch.draft_spans;
  if (replies > 0)
    context.launch(
        batch.generated_rows - batch.draft_rows == replies ? delta_decode_kernel<true> : delta_decode_kernel<false>,
        {dim3(args.shape.value_heads, batch.generated_spans), kDeltaThreads}, args);
  if (batch.draft_spans > 0) delta_drafts(context, args);
  for (const Span& span : batch.prompts) delta_prefill(context, args, span);
  if (batch.row_count - batch.draft_rows > replies) {
    const dim3 blocks(args.shape.channels() / kDeltaHead, batch.generated_spans + batch.prompts.size());
    context.launch(remember_inputs_kernel, {blocks, kDeltaHead}, args);
  }
}

}  // namespace tidepool::cuda

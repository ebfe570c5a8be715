#include "device/cuda/runtime/persistent_kernel.cuh"

#include <algorithm>

#include "device/cuda/dense.cuh"
#include "device/cuda/recurrent/delta_decode.cuh"
#include "device/cuda/runtime/grid_barrier.cuh"

// The persistent kernel. It has a block for each SM, and a barrier among them takes the place of each launch. A block
// loads its first weights of an op before that barrier.
namespace tidepool::cuda {
namespace {

constexpr int kMaxOps = 20;
constexpr int kStaticSharedBytes = 2048;

struct Program {
  PersistentOp ops[kMaxOps];
  int count;
  BarrierCounters* counters;
};

__global__ void __launch_bounds__(kRowThreads, 1) persistent_kernel(const __grid_constant__ Program program) {
  extern __shared__ InputSlice slices[];
  __shared__ GridBarrier barrier;
  begin_kernel();
  if (threadIdx.x == 0) barrier.call_roll(program.counters);
  __syncthreads();
  const int rank = shuffle(barrier.rank(), 0);  // tells the compiler that all lanes agree
  const int size = shuffle(barrier.size(), 0);

  for (int index = 0; index < program.count && rank < size; ++index) {
    const PersistentOp& op = program.ops[index];
    if (index > 0) barrier.arrive();
    if (rank >= op.tasks) barrier.wait_for_all();
    for (int task = rank; task < op.tasks; task += size) {
      if (!op.is_product) {
        recur_head<true>(op.delta, op.delta.batch.spans[0], task, [&] { barrier.wait_for_all(); });
        continue;
      }
      multiply_rows<1, true, 2>(op.product, task, slices, [&] {
        const RowProduct& product = op.product;
        if (const int at = threadIdx.x * kWarpSize; product.args.norm != nullptr && at < product.matrix.inputs)
          prefetch_to_l2(product.args.norm + at);
        barrier.wait_for_all();
      });
    }
  }
  if (threadIdx.x == 0) barrier.depart();
}

}  // namespace

Buffer PersistentKernel::make_counters(const Context& context) {
  Buffer counters = context.allocate(sizeof(BarrierCounters));
  TIDEPOOL_CUDA_CHECK(cudaMemsetAsync(counters.data(), 0, counters.bytes(), context.stream()));
  return counters;
}

bool PersistentKernel::add(const MatmulArgs& args) {
  const std::optional<RowProduct> product = args.rows == 1 ? plan_row_product(context_, args) : std::nullopt;
  if (!product || !product->usual) return false;
  return product->shared_bytes() + kStaticSharedBytes <= context_.max_shared_bytes() && add(PersistentOp(*product));
}

bool PersistentKernel::add(const DeltaArgs& args) {
  const Batch& batch = args.batch;
  return batch.row_count == 1 && batch.generated_rows == 1 && batch.draft_rows == 0 && add(PersistentOp(args));
}

bool PersistentKernel::add(const PersistentOp& op) {
  if (ops_.size() == kMaxOps) flush();
  ops_.push_back(op);
  return true;
}

void PersistentKernel::flush() {
  const std::vector<PersistentOp> ops = std::exchange(ops_, {});
  if (ops.empty()) return;
  if (const PersistentOp& op = ops.front(); ops.size() == 1)
    return op.is_product ? launch_row_product(context_, op.product) : gated_delta(context_, op.delta);

  Program program{.count = static_cast<int>(ops.size()), .counters = counters_.data<BarrierCounters>()};
  std::copy(ops.begin(), ops.end(), program.ops);
  size_t shared_bytes = 0;
  for (const PersistentOp& op : ops)
    shared_bytes = std::max(shared_bytes, op.is_product ? op.product.shared_bytes() : 0);
  context_.launch(persistent_kernel, {context_.sm_count(), kRowThreads, shared_bytes}, program);
}

}  // namespace tidepool::cuda

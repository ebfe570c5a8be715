#include "device/cuda/runtime/chain.cuh"

#include <algorithm>

#include "device/cuda/dense.cuh"
#include "device/cuda/recurrent/delta_rows.cuh"
#include "device/cuda/runtime/crew.cuh"

// The persistent kernel. It has a block for each SM, and a barrier among them takes the place of each launch. A block
// loads its first weights of an op before that barrier.
namespace tidepool::cuda {
namespace {

constexpr int kMaxLinks = 20;
constexpr int kStaticSharedBytes = 2048;

struct Program {
  Link links[kMaxLinks];
  int count;
  CrewCounters* counters;
};

__global__ void __launch_bounds__(kRowThreads, 1) chain_kernel(const __grid_constant__ Program program) {
  extern __shared__ InputSlice slices[];
  __shared__ Crew crew;
  begin_kernel();
  if (threadIdx.x == 0) crew.call_roll(program.counters);
  __syncthreads();
  const int rank = shuffle(crew.rank(), 0);  // tells the compiler that all lanes agree
  const int size = shuffle(crew.size(), 0);

  for (int index = 0; index < program.count && rank < size; ++index) {
    const Link& link = program.links[index];
    if (index > 0) crew.arrive();
    if (rank >= link.tasks) crew.wait_for_all();
    for (int task = rank; task < link.tasks; task += size) {
      if (!link.is_product) {
        recur_head<true>(link.delta, link.delta.batch.spans[0], task, [] { crew.wait_for_all(); });
        continue;
      }
      multiply_row<true, 2>(link.product, task, slices, [&] {
        const RowProduct& product = link.product;
        if (const int at = threadIdx.x * kWarpSize; product.args.norm != nullptr && at < product.matrix.inputs)
          prefetch_to_l2(product.args.norm + at);
        crew.wait_for_all();
      });
    }
  }
  if (threadIdx.x == 0) crew.depart();
}

}  // namespace

Buffer Chain::make_counters(const Context& context) {
  Buffer counters = context.allocate(sizeof(CrewCounters));
  TIDEPOOL_CUDA_CHECK(cudaMemsetAsync(counters.data(), 0, counters.bytes(), context.stream()));
  return counters;
}

bool Chain::add(const MatmulArgs& args) {
  const std::optional<RowProduct> product = args.rows == 1 ? plan_row_product(context_, args) : std::nullopt;
  if (!product || !product->usual) return false;
  return product->shared_bytes() + kStaticSharedBytes <= context_.max_shared_bytes() && add(Link(*product));
}

bool Chain::add(const DeltaArgs& args) {
  const Batch& batch = args.batch;
  return batch.row_count == 1 && batch.generated_rows == 1 && batch.draft_rows == 0 && add(Link(args));
}

bool Chain::add(const Link& link) {
  if (links_.size() == kMaxLinks) flush();
  links_.push_back(link);
  return true;
}

void Chain::flush() {
  const std::vector<Link> links = std::exchange(links_, {});
  if (links.empty()) return;
  if (const Link& link = links.front(); links.size() == 1)
    return link.is_product ? launch_row_product(context_, link.product) : gated_delta(context_, link.delta);

  Program program{.count = static_cast<int>(links.size()), .counters = counters_.data<CrewCounters>()};
  std::copy(links.begin(), links.end(), program.links);
  size_t shared_bytes = 0;
  for (const Link& link : links)
    shared_bytes = std::max(shared_bytes, link.is_product ? link.product.shared_bytes() : 0);
  context_.launch(chain_kernel, {context_.sm_count(), kRowThreads, shared_bytes}, program);
}

}  // namespace tidepool::cuda

#include "device/cuda/experts/cache.cuh"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "device/cuda/recall/keep_largest.cuh"

// One block finds the hits and gives places to the misses; then the whole card copies those from the host.
namespace tidepool::cuda {
namespace {

constexpr uint32_t kRecentSteps = 8;
constexpr int kCopyBlocks = 64;
constexpr int kCopyThreads = 512;

// Moves misses from the staging area to the coldest slots that this step does not need.
__device__ void admit(const ExpertWork& work, const ExpertTables& tables, uint32_t now, int count) {
  const auto for_each_slot = [&](uint32_t /*least*/, const auto& visit) {
    for (int slot = threadIdx.x; slot < tables.slots; slot += kSelectThreads) {
      const uint32_t age = now - tables.used_at[slot];
      const uint32_t cold = INT32_MAX - __float_as_uint(tables.heat[tables.owners[slot]]);
      visit(slot, age == 0 ? 0 : age < kRecentSteps ? cold : cold | 1U << 31);
    }
  };
  keep_largest(min(count, tables.slots), UINT32_MAX, for_each_slot, [&](int at, int slot) {
    if (tables.used_at[slot] == now) return;
    const int expert = work.misses[at];
    tables.slot_of[tables.owners[slot]] = -1;
    tables.slot_of[expert] = slot;
    tables.owners[slot] = expert;
    tables.used_at[slot] = now;
    work.addresses[expert] = tables.held + slot * work.form.layouts[0].bytes;
  });
}

__global__ void __launch_bounds__(kSelectThreads)
    place_experts(const __grid_constant__ ExpertWork work, const ExpertTables tables, float fade) {
  extern __shared__ int uses[];
  __shared__ int missed;
  const Routing& routing = work.form.routing;
  const size_t bytes = work.form.layouts[0].bytes;
  for (int expert = threadIdx.x; expert <= routing.experts; expert += kSelectThreads) uses[expert] = 0;
  if (threadIdx.x == 0) missed = 0;
  __syncthreads();
  if (threadIdx.x == 0) prefetch_run(tables.counters, tables.bytes);
  begin_kernel();

  const uint32_t now = tables.counters->clock + 1;
  for (int i = threadIdx.x; i < work.rows * work.form.per_row; i += kSelectThreads)
    atomicAdd(&uses[work.choices[i].expert], 1);
  __syncthreads();
  for (int expert = threadIdx.x; expert < routing.experts; expert += kSelectThreads) {
    const int slot = tables.slot_of[expert];
    tables.heat[expert] = tables.heat[expert] * fade + uses[expert];
    if (uses[expert] == 0) continue;
    atomicAdd(&tables.counters->chosen, 1ULL);
    if (slot >= 0) {
      tables.used_at[slot] = now;
      work.addresses[expert] = tables.held + slot * bytes;
    } else {
      const int at = atomicAdd(&missed, 1);
      work.misses[at] = expert;
      work.addresses[expert] = work.staging + at * bytes;
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    *work.miss_count = missed;
    tables.counters->clock = now;
    atomicAdd(&tables.counters->missed, static_cast<unsigned long long>(missed));
  }
  if (missed > 0) admit(work, tables, now, missed);
}

// All of a thread's loads cross the bus together.
__global__ void __launch_bounds__(kCopyThreads)
    copy_experts(const __grid_constant__ ExpertWork work, const std::byte* backings) {
  constexpr int kLoads = 4;
  constexpr int kStride = kCopyBlocks * kCopyThreads;
  begin_kernel();
  const size_t bytes = work.form.layouts[0].bytes;
  const int units = bytes / sizeof(uint4);
  for (int miss = 0, count = *work.miss_count; miss < count; ++miss) {
    const int expert = work.misses[miss];
    const auto* from = reinterpret_cast<const uint4*>(backings + expert * bytes);
    auto* to = reinterpret_cast<uint4*>(const_cast<std::byte*>(work.addresses[expert]));
    for (int first = blockIdx.x * kCopyThreads + threadIdx.x; first < units; first += kLoads * kStride) {
      uint4 held[kLoads];
#pragma unroll
      for (int i = 0, at = first; i < kLoads; ++i, at += kStride) held[i] = at < units ? from[at] : uint4{};
#pragma unroll
      for (int i = 0, at = first; i < kLoads; ++i, at += kStride) {
        if (at < units) to[at] = held[i];
      }
    }
  }
}

ExpertTables place_tables(const Context& context, int experts, int slots, Buffer& storage) {
  Arena sizer;
  const ExpertTables unplaced(sizer, experts, slots);
  storage = context.allocate(sizer.bytes());
  Arena arena(storage.data());
  return {arena, experts, slots};
}

}  // namespace

ExpertCache::ExpertCache(const Context& context, const ExpertForm& form, const ExpertSlots& slots, std::byte* held,
                         Buffer backings)
    : context_(context),
      experts_(form.routing.experts),
      backings_(std::move(backings)),
      tables_(place_tables(context, experts_, slots.count, storage_)) {
  tables_.held = held;
  tables_.backings = backings_.data();
  std::vector<float> heat(slots.heat.begin(), slots.heat.end());
  heat.resize(experts_);
  std::vector<int> owners(experts_);
  std::iota(owners.begin(), owners.end(), 0);
  std::stable_sort(owners.begin(), owners.end(), [&](int a, int b) { return heat[a] > heat[b]; });
  std::vector<int> slot_of(experts_, -1);

  const auto copy = [&](void* to, const void* from, size_t bytes) {
    TIDEPOOL_CUDA_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, context.stream()));
  };
  const size_t bytes = form.layouts[0].bytes;
  for (int slot = 0; slot < slots.count; ++slot) {
    slot_of[owners[slot]] = slot;
    copy(held + slot * bytes, backings_.data() + owners[slot] * bytes, bytes);
  }
  const ExpertTables::Counters counters{.clock = kRecentSteps};
  copy(tables_.counters, &counters, sizeof counters);
  copy(tables_.heat, heat.data(), experts_ * sizeof(float));
  copy(tables_.slot_of, slot_of.data(), experts_ * sizeof(int));
  copy(tables_.owners, owners.data(), slots.count * sizeof(int));
  TIDEPOOL_CUDA_CHECK(cudaMemsetAsync(tables_.used_at, 0, slots.count * sizeof(uint32_t), context.stream()));
  TIDEPOOL_CUDA_CHECK(cudaStreamSynchronize(context.stream()));
}

void ExpertCache::fetch(const ExpertWork& work) const {
  const float fade = std::exp2(-static_cast<float>(work.rows) / ExpertUse::kHalfLifeRows);
  context_.launch(place_experts, {1, kSelectThreads, (experts_ + 1) * sizeof(int)}, work, tables_, fade);
  context_.launch(copy_experts, {kCopyBlocks, kCopyThreads}, work, tables_.backings);
}

ExpertUse ExpertCache::read_use() const {
  TIDEPOOL_CUDA_CHECK(cudaSetDevice(context_.ordinal()));
  const ExpertTables::Counters counters = read_back(context_, tables_.counters, 1)[0];
  return {read_back(context_, tables_.heat, experts_), counters.chosen, counters.missed};
}

}  // namespace tidepool::cuda

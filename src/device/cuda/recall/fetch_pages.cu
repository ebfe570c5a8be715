#include <algorithm>

#include "device/cuda/attention/attention.cuh"
#include "device/cuda/attention/kv_pages.cuh"
#include "device/cuda/recall/keep_largest.cuh"

// One block per KV head finds hits and gives slots to misses; then the whole card copies those from the host, or
// attention does as it reads them.
namespace tidepool::cuda {
namespace {

constexpr int kMaxAdmitted = 16384;  // pages per KV head and step; further misses are read from their backings
constexpr int kSectorSlots = 32 / sizeof(int32_t);
constexpr int32_t kNoSlot = -1;
constexpr int32_t kClaimed = -2;  // in slot_of, during a fetch: this miss has been counted

struct Miss {
  const std::byte* backing;
  std::byte* copy;  // null if no slot was left
  int32_t page;
  int32_t entry;  // of the lists
};

struct Misses {
  Misses(Arena& arena, const AttentionShape& shape, const OpLimits& limits)
      : capacity(
            std::min<int64_t>(int64_t{limits.generated_rows} * ceil_div(limits.context, kPageTokens), kMaxAdmitted)),
        counts(arena.take<int>(shape.kv_heads)),
        lists(arena.take<Miss>(shape.kv_heads * capacity)) {}

  int capacity;
  int* counts;  // [kv_heads]
  Miss* lists;  // [kv_heads][capacity]
};

// The slots of this block's KV head.
struct HeadPool {
  __device__ explicit HeadPool(const FetchArgs& args)
      : pool(args.pool),
        page_bytes(args.kv.shape.page_bytes()),
        owners(pool.owners + blockIdx.x * pool.slots),
        used_at(pool.used_at + blockIdx.x * pool.slots) {}

  __device__ int32_t& slot_of(int32_t page) const {
    return pool.slot_of[static_cast<size_t>(page / kChunkPages) * pool.slot_of_stride + blockIdx.x * kChunkPages +
                        page % kChunkPages];
  }
  __device__ std::byte* data(int slot) const { return pool.pages + (blockIdx.x * pool.slots + slot) * page_bytes; }

  const PoolLayer& pool;
  size_t page_bytes;
  int32_t* owners;
  uint32_t* used_at;
};

struct ChosenPage {
  int32_t entry;  // of the lists
  const std::byte* backing;
  bool on_host;
  int32_t number;  // as the pool counts
  int32_t slot;
  int32_t owner;  // of that slot, which may be another page by now
};

// Calls visit(ChosenPage) for this thread's share of all that the batch chose in this block's KV head. Each row has a
// team of threads. Finding a page takes four loads in a row, so a thread looks for several at once.
template <typename Visit>
__device__ void for_each_chosen(const FetchArgs& args, const HeadPool& pool, const Visit& visit) {
  constexpr int kAtOnce = 3;
  const int capacity = args.choice.capacity;
  const int team = max(kSelectThreads / args.batch.generated_rows, 1);
  for (int row = threadIdx.x / team; row < args.batch.generated_rows; row += kSelectThreads) {
    const int list = row * gridDim.x + blockIdx.x;
    const int count = args.choice.counts[list];
    const int sequence = locate_row(args.batch, row).sequence;
    const int start = list * capacity;
    int first = threadIdx.x % team;
    do {
      ChosenPage found[kAtOnce];
      int pages[kAtOnce], ids[kAtOnce];
      const auto each = [&](int end, const auto& step) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (first + i * team < end) step(i);
        }
      };
      each(capacity, [&](int i) { pages[i] = args.choice.pages[start + first + i * team]; });
      each(count, [&](int i) { ids[i] = chunk_id(args.kv, sequence, pages[i] / kChunkPages); });
      each(count, [&](int i) {
        const int32_t number = ids[i] * kChunkPages + pages[i] % kChunkPages;
        const ChunkBacking backing = args.kv.tables.backings[ids[i]];
        found[i] = {start + first + i * team,
                    backing.data + args.kv.offset + page_offset(args.kv.shape, blockIdx.x, pages[i]),
                    backing.location != Location::device, number, args.pool.slots > 0 ? pool.slot_of(number) : kNoSlot};
      });
      each(count, [&](int i) { found[i].owner = found[i].slot >= 0 ? pool.owners[found[i].slot] : kNoSlot; });
      each(count, [&](int i) { visit(found[i]); });
    } while ((first += kAtOnce * team) < count);
  }
}

// Pairs the misses with the oldest slots. A slot of age zero is needed by this step, so its miss goes without.
__device__ void admit(const HeadPool& pool, uint32_t now, Miss* misses, int count) {
  const auto for_each_slot = [&](uint32_t /*least*/, const auto& visit) {
    for (int slot = threadIdx.x; slot < pool.pool.slots; slot += kSelectThreads) {
      visit(slot, min(now - pool.used_at[slot], now));
    }
  };
  keep_largest(count, now, for_each_slot, [&](int at, int slot) {
    if (pool.used_at[slot] == now) return;
    const int32_t page = misses[at].page;
    misses[at].copy = pool.data(slot);
    pool.owners[slot] = page;
    pool.used_at[slot] = now;
    pool.slot_of(page) = slot;
  });
}

// Grid: (kv_heads).
__global__ void __launch_bounds__(kSelectThreads)
    assign_slots(const __grid_constant__ FetchArgs args, const Misses misses) {
  __shared__ int chosen;
  __shared__ int missed;
  let_next_kernel_start();
  const HeadPool pool(args);
  const bool pooled = args.pool.slots > 0;
  const bool leaves_copying = args.choice.slots != nullptr;
  const int room = min(args.pool.slots, misses.capacity);
  Miss* list = misses.lists + blockIdx.x * misses.capacity;
  if (threadIdx.x == 0) chosen = missed = 0;
  for (int slot = threadIdx.x * kSectorSlots; slot < args.pool.slots; slot += kSelectThreads * kSectorSlots) {
    prefetch_to_l2(pool.owners + slot);
    prefetch_to_l2(pool.used_at + slot);
  }
  __syncthreads();
  wait_for_earlier_kernels();

  const uint32_t now = pooled ? args.pool.clocks[blockIdx.x] + 1 : 0;
  for_each_chosen(args, pool, [&](const ChosenPage& page) {
    atomicAdd(&chosen, 1);
    const bool hit = page.on_host && page.owner == page.number;
    args.choice.addresses[page.entry] = hit ? pool.data(page.slot) : page.backing;
    if (leaves_copying) args.choice.slots[page.entry] = nullptr;
    if (hit) pool.used_at[page.slot] = now;
    if (hit || !page.on_host) return;
    if (pooled && atomicExch(&pool.slot_of(page.number), kClaimed) == kClaimed) return;
    const int at = atomicAdd(&missed, 1);
    if (at < room) list[at] = {page.backing, nullptr, page.number, page.entry};
  });
  __syncthreads();

  const int count = min(missed, room);
  if (threadIdx.x == 0) {
    misses.counts[blockIdx.x] = count;
    if (pooled) args.pool.clocks[blockIdx.x] = now;
    if (args.pool.counters != nullptr) {
      atomicAdd(&args.pool.counters->chosen, chosen);
      atomicAdd(&args.pool.counters->missed, missed);
    }
  }
  if (count == 0) return;
  admit(pool, now, list, count);
  __syncthreads();
  if (leaves_copying) {
    bool any_refused = missed > room;
    for (int at = threadIdx.x; at < count; at += kSelectThreads)
      any_refused |= (args.choice.slots[list[at].entry] = list[at].copy) == nullptr;
    if (__syncthreads_or(any_refused) == 0) return;
  }
  for_each_chosen(args, pool, [&](const ChosenPage& page) {
    if (page.slot == kClaimed) pool.slot_of(page.number) = kNoSlot;
    if (page.on_host && page.slot >= 0 && !leaves_copying) args.choice.addresses[page.entry] = pool.data(page.slot);
  });
}

// Grid: (any, kv_heads).
__global__ void __launch_bounds__(kCopyThreads) copy_pages(const Misses misses, int page_bytes) {
  begin_kernel();
  const int count = misses.counts[blockIdx.y];
  for (int m = blockIdx.x; m < count; m += gridDim.x) {
    const Miss miss = misses.lists[blockIdx.y * misses.capacity + m];
    if (miss.copy != nullptr) copy_page(miss.copy, miss.backing, page_bytes);
  }
}

// The misses lie in pinned memory. True if all surely got a slot.
bool stage_misses(const Context& context, const FetchArgs& args, const Misses& misses, PageStager& stager) {
  TIDEPOOL_CUDA_CHECK(cudaStreamSynchronize(context.stream()));
  std::vector<PageStager::Copy> copies;
  bool all = true;
  for (int kv_head = 0; kv_head < args.kv.shape.kv_heads; ++kv_head) {
    const int count = misses.counts[kv_head];
    all &= count < std::min(args.pool.slots, misses.capacity);
    for (const Miss& miss : std::span(misses.lists + kv_head * misses.capacity, count)) {
      all &= miss.copy != nullptr;
      if (miss.copy != nullptr) copies.push_back({.to = miss.copy, .from = miss.backing});
    }
  }
  stager.copy(copies, args.kv.shape.page_bytes());
  return all;
}

}  // namespace

size_t Attention::fetch_bytes(const AttentionShape& shape, const OpLimits& limits) {
  Arena arena;
  const Misses misses(arena, shape, limits);
  return arena.bytes();
}

void Attention::fetch_pages(FetchArgs args) {
  if (args.batch.generated_rows == 0) return;
  if (!fetches_while_attending(args.kv, args.batch, args.choice)) args.choice.slots = nullptr;
  const AttentionShape& shape = args.kv.shape;
  Arena arena(args.kv.pageable ? stager_.value().mailbox() : context_.workspace().data());
  const Misses misses(arena, shape, limits_);
  context_.launch(assign_slots, {dim3(shape.kv_heads), kSelectThreads}, args, misses);
  if (args.kv.pageable) {
    last_fetch_ = {
        .pool = {args.pool.pages, static_cast<size_t>(shape.kv_heads) * args.pool.slots * shape.page_bytes()},
        .left_none = stage_misses(context_, args, misses, *stager_)};
    return;
  }
  if (args.pool.slots == 0 || args.choice.slots != nullptr) return;
  const dim3 blocks(ceil_div(kCopyBlocks, shape.kv_heads), shape.kv_heads);
  context_.launch(copy_pages, {blocks, kCopyThreads}, misses, shape.page_bytes());
}

}  // namespace tidepool::cuda

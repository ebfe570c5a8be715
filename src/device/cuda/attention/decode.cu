#include <algorithm>

#include "base/assert.h"
#include "device/cuda/attention/attention.cuh"
#include "device/cuda/attention/kv_pages.cuh"
#include "device/cuda/attention/tiles.cuh"

// Split-K attention straight over stored pages. A block takes a run of one list for up to eight heads, and has a warp
// for each slice of the head. In a round, every warp scores one page and then sums its slice of all the round's pages.
namespace tidepool::cuda {
namespace {

constexpr int kTileHeads = 8;
constexpr int kMaxWarps = 8;
constexpr int kResidentWarps = 16;
constexpr int kPadding = 32;            // bytes after each token in shared memory, against bank conflicts
constexpr int kSharedBytes = 48 << 10;  // so that several blocks share a multiprocessor, and hide each other's loads
constexpr int kMaxSplitRows = 256;      // splits times rows, unless kMaxSplitPages needs more
constexpr int kMaxSplitPages = 2048;    // so that a split fits the staging area
constexpr int kPageScores = kTileHeads * kPageTokens;

constexpr int padded_bytes(Plane plane) { return plane.bytes() + kPageTokens * kPadding; }

// Shared memory: query fragments, then the scores, key planes and value planes of a round.
struct Rounds {
  explicit Rounds(const AttentionShape& shape)
      : key_stride(padded_bytes(shape.keys())), value_stride(padded_bytes(shape.values())) {
    const int page_bytes = kPageScores * sizeof(float) + key_stride + value_stride;
    scores = kTileHeads * shape.head_size * sizeof(half);
    pages = std::min(shape.head_size / kSliceSize, (kSharedBytes - scores) / page_bytes);
    keys = scores + pages * kPageScores * sizeof(float);
    values = keys + pages * key_stride;
    bytes = scores + pages * page_bytes;
  }

  // A list is cut by its length alone, so the result cannot depend on where its pages are. Runs are contiguous:
  // dealing rounds to the splits in turn is a fifth slower over a long context.
  constexpr int split_pages(int count, int splits) const { return ceil_div(count, splits * pages) * pages; }

  int key_stride, value_stride;
  int pages;
  int scores, keys, values, bytes;
};

int longest_list(const OpLimits& limits) { return ceil_div(limits.context + kMaxDraftRows, kPageTokens); }
int fewest_splits(const OpLimits& limits) { return ceil_div(longest_list(limits), kMaxSplitPages); }

struct Workspace {
  Workspace(Arena& arena, const AttentionShape& shape, const OpLimits& limits)
      : staging_pages(limits.paged ? std::min(longest_list(limits), kMaxSplitPages) + kMaxWarps : 0) {
    const size_t lines = std::max(kMaxSplitRows, limits.generated_rows * fewest_splits(limits)) * shape.heads;
    softmax.weighted = arena.take<float>(lines * shape.head_size);
    softmax.totals = arena.take<float2>(lines);
    softmax.used = arena.take<int>(limits.generated_rows * shape.kv_heads);
    staging = arena.take<std::byte>(staging_pages * shape.page_bytes());
  }

  SplitSoftmax softmax;
  size_t staging_pages;
  std::byte* staging;  // for pageable pages without a slot
};

// By one warp. Calls copy(place in shared memory, offset in the plane) for each of the lane's 16 bytes.
template <int kSize, typename Types, typename Copy>
__device__ void copy_plane(KvType stored_as, std::byte* shared, const Copy& copy) {
  Types::with(stored_as, [&](auto type) {
    constexpr Plane kPlane{type(), kSize};
    constexpr int kStep = kWarpSize * sizeof(uint4);
    constexpr int kTokenBytes = kPlane.code_bytes_per_token();
    static_assert(kStep % kTokenBytes == 0 || kTokenBytes % kStep == 0);
    const int own = lane_index() * sizeof(uint4);
    const auto copy_before = [&](int end, int at, std::byte* to) {
      if (at + kStep <= end || at + own < end) copy(to, own + at);
    };
    std::byte* codes = shared + own + own / kTokenBytes * kPadding;
#pragma unroll
    for (int at = 0; at < kPlane.tops_offset(); at += kStep) {
      copy_before(kPlane.tops_offset(), at, codes + (at + at / kTokenBytes * kPadding));
    }
#pragma unroll
    for (int at = kPlane.tops_offset(); at < kPlane.bytes(); at += kStep) {
      copy_before(kPlane.bytes(), at, shared + own + (at + kPageTokens * kPadding));
    }
  });
}

template <int kSize, typename Types>
__device__ void start_copy(KvType stored_as, std::byte* shared, const std::byte* global) {
  copy_plane<kSize, Types>(stored_as, shared, [&](std::byte* to, int at) { copy_async(to, global + at); });
}

// Each lane stores what it loaded.
template <int kSize, typename Types>
__device__ void store_plane(KvType stored_as, std::byte* shared, std::byte* global) {
  copy_plane<kSize, Types>(stored_as, shared, [&](const std::byte* from, int at) {
    *reinterpret_cast<uint4*>(global + at) = *reinterpret_cast<const uint4*>(from);
  });
}

// By one warp. Doing it here keeps value_fragments() from testing every page for tokens not yet written.
__device__ void clear_tokens(Plane plane, std::byte* shared, int written) {
  if (const int count = plane.scales_per_token(); count > 0) {
    auto* scales = reinterpret_cast<uint16_t*>(shared + plane.scales_offset() + kPageTokens * kPadding);
#pragma unroll 1
    for (int i = written * count + lane_index(); i < kPageTokens * count; i += kWarpSize) scales[i] = 0;
  } else {
    const int units = (plane.code_bytes_per_token() + kPadding) / sizeof(uint4);
    auto* codes = reinterpret_cast<uint4*>(shared);
#pragma unroll 1
    for (int i = written * units + lane_index(); i < kPageTokens * units; i += kWarpSize) codes[i] = {};
  }
}

__device__ bool sees(const RowPlace& row, int first_visible, int stored) {
  if (stored > row.stored) return false;
  int position = stored;
  if (row.hidden != 0 && stored >= row.start) {
    const uint64_t bit = uint64_t{1} << (stored - row.start);
    if ((row.hidden & bit) != 0) return false;
    position -= __popcll(row.hidden & (bit - 1));
  }
  return position >= first_visible;
}

// Writes [head][token], with tokens in the order of value_token().
template <int kSize, typename Types>
__device__ void score_page(const AttentionShape& shape, const RowPlace& row, int page, float log_weight,
                           const std::byte* keys, const uint4* queries, float* scores) {
  const int g = lane_index() / 4, t = lane_index() % 4;
  float sums[2][4] = {};
  Types::with(shape.key_type, [&](auto type) {
    const PlaneView plane({type(), kSize}, keys, kPadding);
#pragma unroll(std::is_same_v <Types, UsualTypes> ? kSize / kKvBlock : 2)
    for (int block = 0; block < kSize / kKvBlock; ++block) {
      const uint4 low = read_octet<type()>(plane, g, block, t);
      const uint4 high = read_octet<type()>(plane, g + 8, block, t);
      const uint4 query = queries[block * kWarpSize + lane_index()];
      mma(sums[0], {low.x, high.x, low.y, high.y}, query.x, query.y);
      mma(sums[1], {low.z, high.z, low.w, high.w}, query.z, query.w);
    }
  });
#pragma unroll
  for (int c = 0; c < 4; ++c) sums[0][c] += sums[1][c];
  if (shape.score_cap > 0) {
    for (float& score : sums[0]) score = capped(score, shape.score_cap);
  }
  const int first_visible = shape.first_visible(row.position);
  const bool sees_all = page * kPageTokens >= first_visible && (page + 1) * kPageTokens <= row.start;
#pragma unroll
  for (int c = 0; c < 4; c += 2) {
    const int token = g + 4 * c;
    const bool seen = sees_all || sees(row, first_visible, page * kPageTokens + token);
    float* out = scores + 2 * t * kPageTokens + token % 4 * 4 + token / 4;
    out[0] = seen ? sums[0][c] + log_weight : -INFINITY;
    out[kPageTokens] = seen ? sums[0][c + 1] + log_weight : -INFINITY;
  }
}

// One warp's slice of the running softmax. A lane has the peak and part of the sum of head g, and for heads 2t and
// 2t + 1 the weighted values of octet g.
template <int kSize, typename Types>
struct SliceSoftmax {
  static constexpr int kWarps = kSize / kSliceSize;

  float weighted[4][4] = {};
  float peak = kNoScore;
  float sum = 0;

  __device__ void add_round(KvType value_type, const float* scores, const std::byte* values, int pages) {
    const auto own_scores = [&](int page) {
      return reinterpret_cast<const float4*>(scores + page * kPageScores)[lane_index()];
    };
    float top = peak;
#pragma unroll
    for (int page = 0; page < kWarps; ++page) {
      const float4 s = own_scores(page < pages ? page : 0);
      top = fmaxf(top, fmaxf(fmaxf(s.x, s.y), fmaxf(s.z, s.w)));
    }
    top = warp_max<4>(top);
    const float shrink = fast_exp2(peak - top);
    const float shrinks[2] = {shuffle(shrink, lane_index() % 4 * 8), shuffle(shrink, lane_index() % 4 * 8 + 4)};
    peak = top;
    sum *= shrink;
#pragma unroll
    for (int i = 0; i < 16; ++i) weighted[i / 4][i % 4] *= shrinks[i % 2];

    Types::with(value_type, [&](auto type) {
      constexpr Plane kPlane{type(), kSize};
#pragma unroll 1
      for (int page = 0; page < pages; ++page) {
        uint4 fragments[4];
        value_fragments<type()>({kPlane, values + page * padded_bytes(kPlane), kPadding}, warp_index(), fragments);
        const float4 s = own_scores(page);
        const float4 w = {fast_exp2(s.x - top), fast_exp2(s.y - top), fast_exp2(s.z - top), fast_exp2(s.w - top)};
        sum += (w.x + w.y) + (w.z + w.w);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const uint4 f = fragments[j];
          mma(weighted[j], {f.x, f.y, f.z, f.w}, pack_halves(w.x, w.y), pack_halves(w.z, w.w));
        }
      }
    });
  }

  __device__ void store(const SplitSoftmax& softmax, size_t first_line, int heads) const {
    const int g = lane_index() / 4, t = lane_index() % 4;
    const float total = warp_sum<4>(sum);
    if (warp_index() == 0 && t == 0 && g < heads) softmax.totals[first_line + g] = {peak, total};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (2 * t + i >= heads) break;
      auto* out = reinterpret_cast<float4*>(softmax.weighted + (first_line + 2 * t + i) * kSize +
                                            warp_index() * kSliceSize + g * kOctet);
      out[0] = {weighted[0][i], weighted[0][2 + i], weighted[1][i], weighted[1][2 + i]};
      out[1] = {weighted[2][i], weighted[2][2 + i], weighted[3][i], weighted[3][2 + i]};
    }
  }
};

struct ListedPage {
  const std::byte* data;
  int number;
  float log_weight;
  std::byte* slot;  // of the pool, which this kernel fills as it reads the page; or null

  __device__ ListedPage in_lane(int lane) const {
    const auto address = [lane](const std::byte* own) {
      return reinterpret_cast<std::byte*>(shuffle(reinterpret_cast<uintptr_t>(own), lane));
    };
    return {address(data), shuffle(number, lane), shuffle(log_weight, lane), address(slot)};
  }
};

// Grid: (tasks, tiles of heads). Task list * splits + split counts from `first_task`.
template <int kSize, typename Types>
__global__ void __launch_bounds__(kSize / kSliceSize * kWarpSize, kResidentWarps / (kSize / kSliceSize))
    attend_split(const AttendArgs args, const Rounds rounds, const SplitSoftmax softmax, int first_task) {
  extern __shared__ __align__(16) std::byte shared[];
  let_next_kernel_start();
  const AttentionShape& shape = args.kv.shape;
  const int list = (first_task + blockIdx.x) / softmax.splits;
  const int split = (first_task + blockIdx.x) % softmax.splits;
  const int row = list / shape.kv_heads;
  const int kv_head = list % shape.kv_heads;
  const int first_head = kv_head * shape.group() + blockIdx.y * kTileHeads;
  const int heads = min(shape.group() - static_cast<int>(blockIdx.y) * kTileHeads, kTileHeads);
  const float* query = args.queries + (row * shape.heads + first_head + min(lane_index() / 4, heads - 1)) * kSize;
  const RowPlace place = locate_row(args.batch, row);
  const int first_page = shape.first_visible(place.position) / kPageTokens;
  const int visible_pages = place.stored / kPageTokens + 1 - first_page;  // no list is longer
  if (split * rounds.pages >= visible_pages) return;

  // Where every split is a single round, its pages are read without waiting for the list's length.
  const bool chosen = args.choice.capacity > 0;
  const bool single_round = chosen && args.choice.capacity <= softmax.splits * rounds.pages;
  if (chosen) wait_for_earlier_kernels();
  const int count = chosen ? args.choice.counts[list] : visible_pages;
  const int split_pages = single_round ? rounds.pages : rounds.split_pages(count, softmax.splits);
  const int begin = split * split_pages;

  // Lane i finds this warp's entry in the round i after the one that starts at `first`.
  const auto find_pages = [&](int first) -> ListedPage {
    const int i = first + lane_index() * rounds.pages + warp_index();
    if (i >= min(begin + split_pages, chosen ? args.choice.capacity : visible_pages)) return {};
    if (!chosen) return {page_backing(args.kv, place.sequence, kv_head, first_page + i), first_page + i};
    const size_t at = static_cast<size_t>(list) * args.choice.capacity + i;
    return {args.choice.addresses[at], args.choice.pages[at], args.choice.log_weights[at],
            args.choice.slots != nullptr ? args.choice.slots[at] : nullptr};
  };
  ListedPage found = find_pages(begin);
  wait_for_earlier_kernels();
  constexpr int kSliceBlocks = kSliceSize / kKvBlock;
  float own_query[kSliceBlocks][kOctet];
#pragma unroll
  for (int i = 0; i < kSliceBlocks; ++i) load_query_octet(query, warp_index() * kSliceBlocks + i, own_query[i]);
  const int end = min(begin + split_pages, count);
  if (begin >= end) return;

  auto* queries = reinterpret_cast<uint4*>(shared);
  auto* scores = reinterpret_cast<float*>(shared + rounds.scores);
  std::byte* own_keys = shared + rounds.keys + warp_index() * rounds.key_stride;
  std::byte* own_values = shared + rounds.values + warp_index() * rounds.value_stride;
  const int key_bytes = rounds.key_stride - kPageTokens * kPadding;
  const auto has_page = [&](int first) { return warp_index() < rounds.pages && first + warp_index() < end; };
  const auto load_keys = [&](int first, const std::byte* data) {
    if (has_page(first)) start_copy<kSize, Types>(shape.key_type, own_keys, data);
    commit_copies();
  };
  const auto load_values = [&](int first, const std::byte* data) {
    if (has_page(first)) start_copy<kSize, Types>(shape.value_type, own_values, data + key_bytes);
    commit_copies();
  };
  ListedPage page = found.in_lane(0);
  load_keys(begin, page.data);
  load_values(begin, page.data);
#pragma unroll
  for (int i = 0; i < kSliceBlocks; ++i) {
    queries[(warp_index() * kSliceBlocks + i) * kWarpSize + lane_index()] = to_halves(own_query[i], kLog2E);
  }
  __syncthreads();

  SliceSoftmax<kSize, Types> slice;
  for (int first = begin, round = 1; first < end; first += rounds.pages, ++round) {
    if (round % kWarpSize == 0) found = find_pages(first + rounds.pages);
    const ListedPage next = found.in_lane(round % kWarpSize);
    wait_for_copies<1>();
    sync_warp();
    if (has_page(first)) {
      score_page<kSize, Types>(shape, place, page.number, page.log_weight * kLog2E, own_keys, queries,
                               scores + warp_index() * kPageScores);
      if (page.slot != nullptr) store_plane<kSize, Types>(shape.key_type, own_keys, page.slot);
    }
    sync_warp();
    load_keys(first + rounds.pages, next.data);
    wait_for_copies<1>();
    if (has_page(first) && page.slot != nullptr)
      store_plane<kSize, Types>(shape.value_type, own_values, page.slot + key_bytes);
    if (has_page(first) && first + warp_index() == count - 1) {
      sync_warp();
      clear_tokens({shape.value_type, kSize}, own_values, place.stored % kPageTokens + 1);
    }
    __syncthreads();
    slice.add_round(shape.value_type, scores, shared + rounds.values, min(rounds.pages, end - first));
    __syncthreads();
    load_values(first + rounds.pages, next.data);
    page = next;
  }
  slice.store(softmax, (static_cast<size_t>(split) * softmax.rows + row) * shape.heads + first_head, heads);
  if (threadIdx.x == 0 && end == count) softmax.used[list] = split + 1;
}

// Most pages are in the pool, which spares asking the driver.
bool is_pageable(const std::byte* address, std::span<const std::byte> pool) {
  if (address >= pool.data() && address < pool.data() + pool.size()) return false;
  cudaPointerAttributes attributes{};
  TIDEPOOL_CUDA_CHECK(cudaPointerGetAttributes(&attributes, address));
  return attributes.type == cudaMemoryTypeUnregistered;
}

// Runs the same tasks in waves, with each wave's pageable pages staged and their addresses replaced meanwhile.
template <typename Launch>
void launch_in_waves(const Context& context, const AttendArgs& args, const Rounds& rounds, const Workspace& workspace,
                     std::span<const std::byte> pool, PageStager& stager, const Launch& launch) {
  const auto upload = [&](void* to, const auto& values) {
    TIDEPOOL_CUDA_CHECK(
        cudaMemcpyAsync(to, values.data(), values.size() * sizeof(values[0]), cudaMemcpyDefault, context.stream()));
  };
  const int lists = args.batch.generated_rows * args.kv.shape.kv_heads;
  const int splits = workspace.softmax.splits;
  const size_t page_bytes = args.kv.shape.page_bytes();
  const auto counts = read_back(context, args.choice.counts, lists);
  const auto backings = read_back(context, args.choice.addresses, static_cast<size_t>(lists) * args.choice.capacity);
  auto addresses = backings;
  std::vector<PageStager::Copy> staged;
  int first_task = 0;
  const auto flush = [&](int end_task) {
    stager.copy(staged, page_bytes);
    upload(args.choice.addresses, addresses);
    launch(first_task, end_task - first_task);
    staged.clear();
    first_task = end_task;
  };
  for (int task = 0; task < lists * splits; ++task) {
    const int count = counts[task / splits];
    const int split_pages = rounds.split_pages(count, splits);
    TIDEPOOL_ASSERT(static_cast<size_t>(split_pages) <= workspace.staging_pages);
    if (staged.size() + split_pages > workspace.staging_pages) flush(task);
    for (int i = task % splits * split_pages, end = std::min(i + split_pages, count); i < end; ++i) {
      const size_t at = static_cast<size_t>(task / splits) * args.choice.capacity + i;
      if (!is_pageable(backings[at], pool)) continue;
      staged.push_back({.to = workspace.staging + staged.size() * page_bytes, .from = backings[at]});
      addresses[at] = staged.back().to;
    }
  }
  flush(lists * splits);
  upload(args.choice.addresses, backings);
}

}  // namespace

size_t Attention::decode_bytes(const AttentionShape& shape, const OpLimits& limits) {
  Arena arena;
  const Workspace workspace(arena, shape, limits);
  return arena.bytes();
}

// Pages that hit are then attended to while others cross the bus. A page that several blocks read would cross it for
// each.
bool Attention::fetches_while_attending(const KvLayer& kv, const Batch& batch, const PageChoice& choice) {
  return choice.slots != nullptr && !kv.pageable && batch.generated_rows == batch.generated_spans &&
         kv.shape.group() <= kTileHeads;
}

void Attention::attend_decode(AttendArgs args) {
  if (!fetches_while_attending(args.kv, args.batch, args.choice)) args.choice.slots = nullptr;
  const AttentionShape& shape = args.kv.shape;
  const Rounds rounds(shape);
  const int rows = args.batch.generated_rows;
  const int tiles = ceil_div(shape.group(), kTileHeads);
  const int threads = shape.head_size / kSliceSize * kWarpSize;
  // Code for types that it does not read still slows a kernel this short, so the usual ones have their own.
  const bool usual = UsualTypes::has(shape.key_type) && UsualTypes::has(shape.value_type);
  const auto kernel = with_head_size(shape.head_size, [usual](auto size) {
    return usual ? attend_split<size(), UsualTypes> : attend_split<size(), AllTypes>;
  });

  // Enough splits to fill the card once. More than a list has rounds would stay empty and change no bit.
  int resident = 0;
  TIDEPOOL_CUDA_CHECK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, threads, rounds.bytes));
  const int filling = std::min(resident * context_.sm_count() / (rows * shape.kv_heads * tiles), kMaxSplitRows / rows);
  const int most = ceil_div(args.choice.capacity > 0 ? args.choice.capacity : longest_list(limits_), rounds.pages);

  Arena arena(context_.workspace().data());
  Workspace workspace(arena, shape, limits_);
  workspace.softmax.rows = rows;
  workspace.softmax.splits = std::min(std::max(filling, fewest_splits(limits_)), most);
  const auto launch = [&](int first_task, int tasks) {
    context_.launch(kernel, {dim3(tasks, tiles), dim3(threads), static_cast<size_t>(rounds.bytes)}, args, rounds,
                    workspace.softmax, first_task);
  };
  if (args.kv.pageable && args.choice.capacity > 0 && !last_fetch_.left_none) {
    launch_in_waves(context_, args, rounds, workspace, last_fetch_.pool, stager_.value(), launch);
  } else {
    launch(0, rows * shape.kv_heads * workspace.softmax.splits);
  }
  finish_softmax(context_, args, workspace.softmax);
}

}  // namespace tidepool::cuda

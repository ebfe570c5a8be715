#include <algorithm>

#include "base/assert.h"
#include "device/cuda/attention.cuh"
#include "device/cuda/attention_tiles.cuh"
#include "device/cuda/kv_pages.cuh"

// Split-K attention straight over stored pages. A block takes a run of one list and up to eight heads, and has a warp
// for each slice of the head. In each round, every warp scores one page and then sums its slice of all those pages.
namespace tidepool::cuda {
namespace {

constexpr int kTileHeads = 8;
constexpr int kMaxWarps = 4;
constexpr int kPadding = 32;            // bytes after each token in shared memory, against bank conflicts
constexpr int kSharedBytes = 48 << 10;  // so that several blocks share a multiprocessor, and hide each other's loads
constexpr int kMaxSplitRows = 256;      // splits times rows, unless kMaxSplitPages needs more
constexpr int kMaxSplitPages = 2048;    // so that a split fits the staging area
constexpr int kPageScores = kTileHeads * kPageTokens;

constexpr int padded_bytes(Plane plane) { return plane.bytes() + kPageTokens * kPadding; }

// Shared memory: query fragments, then the scores, key planes and value planes of a round.
struct Rounds {
  explicit Rounds(const AttentionShape& shape) {
    const int page_bytes = kPageScores * sizeof(float) + padded_bytes(shape.keys()) + padded_bytes(shape.values());
    scores = kTileHeads * shape.head_size * sizeof(half);
    pages = std::min(shape.head_size / kSliceSize, (kSharedBytes - scores) / page_bytes);
    keys = scores + pages * kPageScores * sizeof(float);
    values = keys + pages * padded_bytes(shape.keys());
    bytes = scores + pages * page_bytes;
  }

  // Lists are cut by their length alone, so the result cannot depend on where their pages are.
  constexpr int split_pages(int count, int splits) const { return round_up(ceil_div(count, splits), pages); }

  int pages;
  int scores, keys, values, bytes;
};

int longest_list(const OpLimits& limits) { return ceil_div(limits.context + kMaxDraftRows, kPageTokens); }
int fewest_splits(const OpLimits& limits) { return ceil_div(longest_list(limits), kMaxSplitPages); }

struct Workspace {
  Workspace(Carver& carver, const AttentionShape& shape, const OpLimits& limits)
      : staging_pages(limits.paged ? std::min(longest_list(limits), kMaxSplitPages) + kMaxWarps : 0) {
    const size_t lines = std::max(kMaxSplitRows, limits.generated_rows * fewest_splits(limits)) * shape.heads;
    softmax.weighted = carver.take<float>(lines * shape.head_size);
    softmax.totals = carver.take<float2>(lines);
    softmax.used = carver.take<int>(limits.generated_rows * shape.kv_heads);
    staging = carver.take<std::byte>(staging_pages * shape.page_bytes());
  }

  SplitSoftmax softmax;
  size_t staging_pages;
  std::byte* staging;  // for pageable pages without a slot
};

// By one warp.
__device__ void start_copy(std::byte* shared, const std::byte* global, Plane plane) {
  const int token_shift = __ffs(plane.code_bytes_per_token()) - 1;
  for (int at = lane_index() * sizeof(uint4); at < plane.bytes(); at += kWarpSize * sizeof(uint4)) {
    copy_async(shared + at + min(at >> token_shift, kPageTokens) * kPadding, global + at);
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
__device__ void score_page(const AttentionShape& shape, const RowPlace& row, int page, const std::byte* keys,
                           const uint4* queries, float* scores) {
  const int g = lane_index() / 4, t = lane_index() % 4;
  const PlaneView plane(shape.keys(), keys, kPadding);
  float sums[2][4] = {};
  with_type(shape.key_type, [&](auto type) {
#pragma unroll 2
    for (int block = 0; block < shape.head_size / kKvBlock; ++block) {
      const uint4 low = read_octet<type()>(plane, g, key_dimension(block));
      const uint4 high = read_octet<type()>(plane, g + 8, key_dimension(block));
      const uint4 query = queries[block * kWarpSize + lane_index()];
      mma(sums[0], {low.x, high.x, low.y, high.y}, query.x, query.y);
      mma(sums[1], {low.z, high.z, low.w, high.w}, query.z, query.w);
    }
  });
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const int token = g + c / 2 * 8;
    const bool seen = sees(row, shape.first_visible(row.position), page * kPageTokens + token);
    scores[(2 * t + c % 2) * kPageTokens + token % 4 * 4 + token / 4] = seen ? sums[0][c] + sums[1][c] : -INFINITY;
  }
}

// One warp's slice of the running softmax. A lane has the peak and part of the sum of head g, and for heads 2t and
// 2t + 1 the weighted values of octet g.
struct SliceSoftmax {
  float weighted[4][4] = {};
  float peak = kNoScore;
  float sum = 0;

  __device__ void add_round(const AttentionShape& shape, const float* scores, const std::byte* values, int pages,
                            int last_written) {
    const auto own_scores = [&](int page) {
      return reinterpret_cast<const float4*>(scores + page * kPageScores)[lane_index()];
    };
    float top = peak;
    for (int page = 0; page < pages; ++page) {
      const float4 s = own_scores(page);
      top = fmaxf(top, fmaxf(fmaxf(s.x, s.y), fmaxf(s.z, s.w)));
    }
    top = warp_max<4>(top);
    const float shrink = fast_exp2(peak - top);
    const float shrinks[2] = {shuffle(shrink, lane_index() % 4 * 8), shuffle(shrink, lane_index() % 4 * 8 + 4)};
    peak = top;
    sum *= shrink;
#pragma unroll
    for (int i = 0; i < 16; ++i) weighted[i / 4][i % 4] *= shrinks[i % 2];

    with_type(shape.value_type, [&](auto type) {
#pragma unroll 1
      for (int page = 0; page < pages; ++page) {
        const PlaneView plane(shape.values(), values + page * padded_bytes(shape.values()), kPadding);
        uint4 fragments[4];
        value_fragments<type()>(plane, warp_index(), page == pages - 1 ? last_written : kPageTokens, fragments);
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

  __device__ void store(const SplitSoftmax& softmax, int head_size, size_t first_line, int heads) const {
    const int g = lane_index() / 4, t = lane_index() % 4;
    const float total = warp_sum<4>(sum);
    if (warp_index() == 0 && t == 0 && g < heads) softmax.totals[first_line + g] = {peak, total};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (2 * t + i >= heads) break;
      auto* out = reinterpret_cast<float4*>(softmax.weighted + (first_line + 2 * t + i) * head_size +
                                            warp_index() * kSliceSize + g * kOctet);
      out[0] = {weighted[0][i], weighted[0][2 + i], weighted[1][i], weighted[1][2 + i]};
      out[1] = {weighted[2][i], weighted[2][2 + i], weighted[3][i], weighted[3][2 + i]};
    }
  }
};

struct ListedPage {
  const std::byte* data;
  int number;
};

// Grid: (tasks, tiles of heads). Task list * splits + split counts from `first_task`.
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 5)
    attend_split(const AttendArgs args, const Rounds rounds, const SplitSoftmax softmax, int first_task) {
  extern __shared__ __align__(16) std::byte shared[];
  let_next_kernel_start();
  const AttentionShape& shape = args.kv.shape;
  const int list = (first_task + blockIdx.x) / softmax.splits;
  const int split = (first_task + blockIdx.x) % softmax.splits;
  const int row = list / shape.kv_heads;
  const int kv_head = list % shape.kv_heads;
  const RowPlace place = locate_row(args.batch, row);
  const int first_page = shape.first_visible(place.position) / kPageTokens;

  const bool chosen = args.choice.capacity > 0;
  if (chosen) wait_for_earlier_kernels();
  const int count = chosen ? args.choice.counts[list] : place.stored / kPageTokens + 1 - first_page;
  const int split_pages = rounds.split_pages(count, softmax.splits);
  const int begin = split * split_pages;
  const int end = min(begin + split_pages, count);
  if (begin >= end) return;

  // This warp's page in the round that starts at `first`, if it has one.
  const auto page_of_round = [&](int first) -> ListedPage {
    const int i = first + warp_index();
    if (warp_index() >= rounds.pages || i >= end) return {};
    if (!chosen) return {page_home(args.kv, place.sequence, kv_head, first_page + i), first_page + i};
    const size_t at = static_cast<size_t>(list) * args.choice.capacity + i;
    return {args.choice.addresses[at], args.choice.pages[at]};
  };
  auto* queries = reinterpret_cast<uint4*>(shared);
  auto* scores = reinterpret_cast<float*>(shared + rounds.scores);
  std::byte* own_keys = shared + rounds.keys + warp_index() * padded_bytes(shape.keys());
  std::byte* own_values = shared + rounds.values + warp_index() * padded_bytes(shape.values());
  const auto load_keys = [&](const ListedPage& page) {
    if (page.data != nullptr) start_copy(own_keys, page.data, shape.keys());
    commit_copies();
  };
  const auto load_values = [&](const ListedPage& page) {
    if (page.data != nullptr) start_copy(own_values, page.data + shape.keys().bytes(), shape.values());
    commit_copies();
  };

  ListedPage page = page_of_round(begin);
  wait_for_earlier_kernels();
  const int first_head = kv_head * shape.group() + blockIdx.y * kTileHeads;
  const int heads = min(shape.group() - static_cast<int>(blockIdx.y) * kTileHeads, kTileHeads);
  const float* query =
      args.queries + (row * shape.heads + first_head + min(lane_index() / 4, heads - 1)) * shape.head_size;
  load_keys(page);
  load_values(page);
#pragma unroll
  for (int i = 0; i < kSliceSize / kKvBlock; ++i) {
    const int block = warp_index() * (kSliceSize / kKvBlock) + i;
    queries[block * kWarpSize + lane_index()] = query_fragment(query, block);
  }
  if (split == 0 && threadIdx.x == 0) softmax.used[list] = ceil_div(count, split_pages);
  __syncthreads();

  SliceSoftmax slice;
  for (int first = begin; first < end; first += rounds.pages) {
    const ListedPage next = page_of_round(first + rounds.pages);
    wait_for_copies<1>();
    sync_warp();
    if (page.data != nullptr)
      score_page(shape, place, page.number, own_keys, queries, scores + warp_index() * kPageScores);
    sync_warp();
    load_keys(next);
    wait_for_copies<1>();
    __syncthreads();
    const int last_written = first + rounds.pages >= count ? place.stored % kPageTokens + 1 : kPageTokens;
    slice.add_round(shape, scores, shared + rounds.values, min(rounds.pages, end - first), last_written);
    __syncthreads();
    load_values(next);
    page = next;
  }
  slice.store(softmax, shape.head_size, (static_cast<size_t>(split) * softmax.rows + row) * shape.heads + first_head,
              heads);
}

bool is_pageable(const void* address) {
  cudaPointerAttributes attributes{};
  TIDEPOOL_CUDA_CHECK(cudaPointerGetAttributes(&attributes, address));
  return attributes.type == cudaMemoryTypeUnregistered;
}

// Runs the same tasks in waves, with each wave's pageable pages staged and their addresses replaced meanwhile.
template <typename Launch>
void launch_in_waves(const Context& context, const AttendArgs& args, const Rounds& rounds, const Workspace& workspace,
                     const Launch& launch) {
  const auto upload = [&](void* to, const auto& values) {
    TIDEPOOL_CUDA_CHECK(
        cudaMemcpyAsync(to, values.data(), values.size() * sizeof(values[0]), cudaMemcpyDefault, context.stream()));
  };
  const int lists = args.batch.generated_rows * args.kv.shape.kv_heads;
  const int splits = workspace.softmax.splits;
  const size_t page_bytes = args.kv.shape.page_bytes();
  const auto counts = read_back(context, args.choice.counts, lists);
  const auto homes = read_back(context, args.choice.addresses, static_cast<size_t>(lists) * args.choice.capacity);
  auto addresses = homes;
  std::vector<std::byte> staged;
  int first_task = 0;
  const auto flush = [&](int end_task) {
    upload(workspace.staging, staged);
    upload(args.choice.addresses, addresses);
    launch(first_task, end_task - first_task);
    staged.clear();
    first_task = end_task;
  };
  for (int task = 0; task < lists * splits; ++task) {
    const int count = counts[task / splits];
    const int split_pages = rounds.split_pages(count, splits);
    TIDEPOOL_ASSERT(static_cast<size_t>(split_pages) <= workspace.staging_pages);
    if (staged.size() / page_bytes + split_pages > workspace.staging_pages) flush(task);
    for (int i = task % splits * split_pages, end = std::min(i + split_pages, count); i < end; ++i) {
      const size_t at = static_cast<size_t>(task / splits) * args.choice.capacity + i;
      if (!is_pageable(homes[at])) continue;
      addresses[at] = workspace.staging + staged.size();
      staged.insert(staged.end(), homes[at], homes[at] + page_bytes);
    }
  }
  flush(lists * splits);
  upload(args.choice.addresses, homes);
}

}  // namespace

size_t Attention::generated_bytes(const AttentionShape& shape, const OpLimits& limits) {
  Carver carver;
  const Workspace workspace(carver, shape, limits);
  return carver.bytes();
}

void Attention::attend_generated(const AttendArgs& args) {
  const AttentionShape& shape = args.kv.shape;
  const Rounds rounds(shape);
  const int rows = args.batch.generated_rows;
  const int tiles = ceil_div(shape.group(), kTileHeads);
  const int threads = shape.head_size / kSliceSize * kWarpSize;

  // Enough splits to fill the card once. More than a list has rounds would stay empty and change no bit.
  int resident = 0;
  TIDEPOOL_CUDA_CHECK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, attend_split, threads, rounds.bytes));
  const int filling = std::min(resident * context_.sm_count() / (rows * shape.kv_heads * tiles), kMaxSplitRows / rows);
  const int most = ceil_div(args.choice.capacity > 0 ? args.choice.capacity : longest_list(limits_), rounds.pages);

  Carver carver(context_.workspace().data());
  Workspace workspace(carver, shape, limits_);
  workspace.softmax.rows = rows;
  workspace.softmax.splits = std::min(std::max(filling, fewest_splits(limits_)), most);
  const auto launch = [&](int first_task, int tasks) {
    context_.launch(attend_split, {dim3(tasks, tiles), dim3(threads), static_cast<size_t>(rounds.bytes)}, args, rounds,
                    workspace.softmax, first_task);
  };
  if (args.kv.pageable && args.choice.capacity > 0) {
    launch_in_waves(context_, args, rounds, workspace, launch);
  } else {
    launch(0, rows * shape.kv_heads * workspace.softmax.splits);
  }
  finish_softmax(context_, args, workspace.softmax);
}

}  // namespace tidepool::cuda

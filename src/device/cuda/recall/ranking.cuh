#pragma once

#include <algorithm>

#include "device/cuda/attention/attention.cuh"
#include "device/cuda/attention/kv_pages.cuh"
#include "device/cuda/recall/keep_largest.cuh"

// What the kernels that choose pages hand to each other. Logarithms are to base 2. They all work on every page up to
// the last candidate, which keeps chunks aligned, and ignore the first pages.
namespace tidepool::cuda {

// Arrays for the lists of kRowsAtOnce rows. A group's heads are taken in tiles.
struct Ranking {
  static constexpr int kTileHeads = 8;  // the columns of an mma
  static constexpr int kWarps = kTileHeads;
  // That estimate one row's masses: about two for each multiprocessor of a large card.
  static constexpr int kRowBlocks = 256;
  static constexpr int kRowsAtOnce = 24;

  Ranking(Arena& arena, const AttentionShape& shape, const OpLimits& limits)
      : tiles(ceil_div(shape.group(), kTileHeads)),
        pages(round_up(ceil_div(limits.context, kPageTokens), kChunkPages)),
        rank_stride(round_up(pages, 4 * kSelectThreads)) {
    share_among(kRowBlocks / (shape.kv_heads * tiles));
    const size_t lists = std::min(limits.generated_rows, kRowsAtOnce) * shape.kv_heads;
    page_masses = arena.take<float>(lists * shape.group() * pages);
    block_masses = arena.take<float>(lists * shape.group() * blocks);
    ranks = arena.take<uint32_t>(lists * rank_stride);
  }

  // A warp keeps its chunks' ids in its lanes.
  int fewest_blocks() const { return ceil_div(most_blocks(), kWarpSize); }
  int most_blocks() const { return ceil_div(pages / kChunkPages, kWarps); }
  void share_among(int wanted_blocks) { blocks = std::clamp(wanted_blocks, fewest_blocks(), most_blocks()); }

  __device__ int first_mass(int list, int group, int member) const {
    return list * group * pages + member * kChunkPages;
  }

  int tiles;
  int pages;
  int rank_stride;
  int blocks;           // for one tile; its chunks are dealt to their warps in turn
  float* page_masses;   // [list][chunks][group][kChunkPages], as logarithms
  float* block_masses;  // [list][group][blocks]
  uint32_t* ranks;      // [list][rank_stride], ordered by rank_index()
  int first_row = 0;
};

inline constexpr float kNoMass = -1e30F;

// A sum of numbers that are given as logarithms.
struct LogSum {
  float peak = kNoMass;
  float sum = 0;

  __device__ void add(float logarithm) {
    const float ratio = fast_exp2(-fabsf(logarithm - peak));
    sum = logarithm > peak ? sum * ratio + 1 : sum + ratio;
    peak = fmaxf(peak, logarithm);
  }
  __device__ float logarithm() const { return fmaxf(peak + fast_log2(sum), kNoMass); }
  __device__ float logarithm_over_warp() const {
    const float top = warp_max(peak);
    return LogSum{top, warp_sum(sum * fast_exp2(peak - top))}.logarithm();
  }
};

// Fills in the masses of so many rows from ranking.first_row on. It may lower ranking.blocks.
void estimate_masses(const Context& context, const ChooseArgs& args, Ranking& ranking, int rows);

}  // namespace tidepool::cuda

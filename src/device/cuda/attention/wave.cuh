#pragma once

#include <algorithm>

#include "device/cuda/attention/choose_blocks.cuh"
#include "device/cuda/attention/tiles.cuh"

// The kernels that take a run of prompt rows over one wave of its history. A line is one row's query head; the lines of
// a KV head are numbered row * group + member, so that any group fills the tiles.
namespace tidepool::cuda {

inline constexpr int kWaveWarps = 8;
inline constexpr int kWaveThreads = kWaveWarps * kWarpSize;
inline constexpr int kWarpLines = 16;
inline constexpr int kMaxBlockLines = kWaveWarps * kWarpLines;
static_assert(kQueryBlockRows % kMaxBlockLines == 0);  // so that no block of lines serves two query blocks
inline constexpr size_t kExpandedBytes = 32 << 20;
// Each wave reads and writes the running softmax, which costs a sparse run more than its products.
inline constexpr int kSparseWaveGrowth = 4;
inline constexpr int kMaxSplitBlocks = 264;
inline constexpr int kMinSplitTokens = 256;

// A warp's registers hold 256 dimensions of its lines, so two warps share those of a larger head.
constexpr int line_warps(int head_size) { return ceil_div(head_size, 256); }
constexpr int block_lines(int head_size) { return kMaxBlockLines / line_warps(head_size); }

// A page's keys, or its values, as uint4s of halves.
constexpr int plane_units(int head_size) { return kPageTokens * head_size / kOctet; }

struct WaveWorkspace {
  WaveWorkspace(Arena& arena, const AttentionShape& shape, const OpLimits& limits) : lists(arena, shape, limits) {
    const size_t chunk_units = shape.kv_heads * kChunkPages * 2 * plane_units(shape.head_size);
    const int chunks = ceil_div(limits.context, kChunkTokens);
    usual_chunks = std::clamp<int>(kExpandedBytes / sizeof(uint4) / chunk_units, 1, chunks);
    wave_chunks = std::min(usual_chunks * (limits.sparse ? kSparseWaveGrowth : 1), chunks);
    most_splits = ceil_div(usual_chunks * kChunkTokens, kMinSplitTokens);
    const size_t lines = static_cast<size_t>(limits.rows) * shape.heads;
    const size_t split_lines = std::min<size_t>(lines * most_splits, kMaxSplitBlocks * block_lines(shape.head_size));
    expanded = arena.take<uint4>(wave_chunks * chunk_units);
    staged = arena.take<std::byte>(limits.paged ? wave_chunks * shape.chunk_bytes() : 0);
    weighted = arena.take<float>(split_lines * shape.head_size);
    totals = arena.take<float2>(std::max(lines, split_lines));
  }

  BlockLists lists;
  int usual_chunks;  // of a wave
  int wave_chunks;   // of the longest
  int most_splits;
  uint4* expanded;    // [kv_heads][wave_chunks][kChunkPages] pages
  std::byte* staged;  // [wave_chunks][chunk_bytes]: copies of those whose backing is on the host
  float* weighted;    // used only if the run is split
  float2* totals;
};

struct Wave {
  int first_chunk;
  int chunks;
  bool first;
  bool sparse;
};

struct WaveArgs {
  AttendArgs attend;
  PromptRun run;
  Wave wave;
  WaveWorkspace workspace;
  SplitSoftmax softmax;
};

// Whether Hopper's kernel serves this shape. It has its own order of expanded pages.
inline bool attends_in_warpgroups(const Context& context, const AttentionShape& shape) {
  return context.has_warpgroups() && line_warps(shape.head_size) == 1;
}

// Dequantises the wave into the workspace.
void expand_wave(const Context& context, const WaveArgs& args);

// `blocks` is (tiles of lines, kv_heads, splits).
void attend_in_warps(const Context& context, dim3 blocks, const WaveArgs& args);
void attend_in_warpgroups(const Context& context, dim3 blocks, const WaveArgs& args);

}  // namespace tidepool::cuda

#pragma once

#include "device/cuda/attention/wave.cuh"

// All of flash attention over a wave but its products: which lines and tiles a block takes, and the running softmax.
namespace tidepool::cuda {

// A line's peak may lag its scores by this much, which spares most rescaling. Weights stay well within f16.
inline constexpr float kPeakSlack = 8;

// The running softmax of a warp's 16 lines, in kSize dimensions, over tiles of kPages. A lane works on lines g and
// g + 8, here called 0 and 1.
template <int kSize, int kPages>
struct WarpSoftmax {
  using Scores = float[2 * kPages][4];  // [i][2 * line + c] is for value_token(i % 2 * 2 + c) of page i / 2

  float weighted[kSize / 8][4] = {};  // [8 * slice + e][2 * line + c] is for dimension e of the slice's octet 2t + c
  float peaks[2] = {kNoScore, kNoScore};
  float sums[2] = {};

  // Calls visit(four floats in memory, their four registers).
  template <typename Visit>
  __device__ void for_each_quad(int line, float* values, const Visit& visit) {
    float* own = values + lane_index() % 4 * 2 * kOctet;
#pragma unroll
    for (int i = 0; i < kSize / 16; ++i) {
      const int slice = i / 4, c = i / 2 % 2, e = i % 2 * 4;
      float(*w)[4] = weighted + 8 * slice + e;
      const int at = 2 * line + c;
      visit(*reinterpret_cast<float4*>(own + (slice * kSliceSize + c * kOctet + e)), w[0][at], w[1][at], w[2][at],
            w[3][at]);
    }
  }

  __device__ void resume(int line, float* values, float2 total) {
    for_each_quad(line, values, [](float4 from, float& a, float& b, float& c, float& d) {
      a = from.x, b = from.y, c = from.z, d = from.w;
    });
    peaks[line] = total.x;
    sums[line] = lane_index() % 4 == 0 ? total.y : 0;
  }

  // Leaves the tile's tokens from `first` to `last`.
  __device__ static void mask(int line, int first, int last, Scores& scores) {
#pragma unroll
    for (int i = 0; i < 4 * kPages; ++i) {
      const int token = i / 4 * kPageTokens + value_token(i % 4);
      float& score = scores[i / 2][2 * line + i % 2];
      score = token < first || token > last ? -INFINITY : score;
    }
  }

  __device__ void raise_peaks(const Scores& scores) {
    float tops[2] = {peaks[0], peaks[1]};
#pragma unroll
    for (int i = 0; i < 8 * kPages; ++i) tops[i / 2 % 2] = fmaxf(tops[i / 2 % 2], scores[i / 4][i % 4]);
    if (ballot(tops[0] - peaks[0] > kPeakSlack || tops[1] - peaks[1] > kPeakSlack) == 0) return;
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      const float top = warp_max<4>(tops[line]);
      const float shrink = fast_exp2(peaks[line] - top);
      peaks[line] = top;
      sums[line] *= shrink;
#pragma unroll
      for (auto& w : weighted) w[2 * line] *= shrink, w[2 * line + 1] *= shrink;
    }
  }

  // One page's weights, as the first operand of its product with the values.
  __device__ void exponentiate(const Scores& scores, int page, uint32_t (&weights)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int line = i % 2;
      const float first = fast_exp2(scores[2 * page + i / 2][2 * line] - peaks[line]);
      const float second = fast_exp2(scores[2 * page + i / 2][2 * line + 1] - peaks[line]);
      sums[line] += first + second;
      weights[i] = pack_halves(first, second);
    }
  }
};

// A block's work. Tiles are numbered as they lie in the sequence or, in a sparse run, in the query block's list.
template <int kHeadSize, int kPages, bool kSparse>
class WaveBlock {
 public:
  static constexpr int kLineWarps = line_warps(kHeadSize);
  static constexpr int kTileUnits = kPages * 2 * plane_units(kHeadSize);
  using Softmax = WarpSoftmax<kHeadSize / kLineWarps, kPages>;

  __device__ explicit WaveBlock(const WaveArgs& args)
      : args_(args),
        shape_(args.attend.kv.shape),
        group_(shape_.group()),
        last_line_(args.run.rows * group_ - 1),
        block_line_((gridDim.x - 1 - blockIdx.x) * kBlockLines),  // the longest blocks first
        list_(size_t{block_line_ / (kQueryBlockRows * group_) * gridDim.y + blockIdx.y} * args.workspace.lists.stride),
        first_position_(position_of(block_line_)) {
    const Wave& wave = args.wave;
    const int last_position = position_of(block_line_ + kBlockLines - 1);
    first_common_ = shape_.first_visible(last_position);
    const int wave_tile = wave.first_chunk * kChunkTiles;
    int first = max(wave_tile, shape_.first_visible(first_position_) / kTileTokens);
    int count = max(min(wave_tile + wave.chunks * kChunkTiles, last_position / kTileTokens + 1) - first, 0);
    if constexpr (kSparse) {
      const int end_chunk = wave.first_chunk + ceil_div(count, kChunkTiles);
      first = args.workspace.lists.before[list_ + wave.first_chunk] * kChunkTiles;
      count = args.workspace.lists.before[list_ + end_chunk] * kChunkTiles - first;
    }
    begin = first + count * blockIdx.z / args.softmax.splits;
    end = first + count * (blockIdx.z + 1) / args.softmax.splits;
  }

  __device__ static int first_dimension() { return warp_index() % kLineWarps * (kHeadSize / kLineWarps); }

  __device__ int stored_tile(int tile) const {
    return kSparse ? args_.workspace.lists.chunks[list_ + tile / kChunkTiles] * kChunkTiles + tile % kChunkTiles : tile;
  }
  __device__ const uint4* expanded(int tile) const {
    const int first_tile = (blockIdx.y * args_.workspace.wave_chunks - args_.wave.first_chunk) * kChunkTiles;
    return args_.workspace.expanded + (first_tile + stored_tile(tile)) * kTileUnits;
  }

  __device__ const float* query(int line) const {
    const size_t before = static_cast<size_t>(args_.run.first_row) * shape_.heads;
    return args_.attend.queries + (before + head_index(line)) * kHeadSize + first_dimension();
  }

  __device__ void resume(Softmax& own) const {
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      if (!args_.wave.first && line_of(line) <= last_line_)
        own.resume(line, weighted(line), args_.softmax.totals[split_index(line)]);
    }
  }

  // Caps and masks a stored tile's scores, and raises the peaks to them.
  __device__ void admit(int stored, typename Softmax::Scores& scores, Softmax& own) const {
    if (shape_.score_cap > 0) {
#pragma unroll
      for (int i = 0; i < 8 * kPages; ++i) scores[i / 4][i % 4] = capped(scores[i / 4][i % 4], shape_.score_cap);
    }
    const int first_token = stored * kTileTokens;
    if (first_token < first_common_ || first_token + kTileTokens - 1 > first_position_) {
#pragma unroll
      for (int line = 0; line < 2; ++line) {
        const int position = position_of(line_of(line));
        own.mask(line, shape_.first_visible(position) - first_token, position - first_token, scores);
      }
    }
    own.raise_peaks(scores);
  }

  __device__ void store(Softmax& own) const {
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      const float sum = warp_sum<4>(own.sums[line]);
      if (line_of(line) > last_line_) continue;
      own.for_each_quad(line, weighted(line), [](float4& to, float a, float b, float c, float d) {
        to = {a, b, c, d};
      });
      if (lane_index() % 4 == 0) args_.softmax.totals[split_index(line)] = {own.peaks[line], sum};
    }
  }

  int begin, end;  // tiles

 private:
  static constexpr int kTileTokens = kPages * kPageTokens;
  static constexpr int kChunkTiles = kChunkTokens / kTileTokens;
  static constexpr int kBlockLines = block_lines(kHeadSize);

  __device__ int line_of(int line) const {
    return block_line_ + warp_index() / kLineWarps * kWarpLines + lane_index() / 4 + 8 * line;
  }
  __device__ int position_of(int line) const {
    return args_.attend.batch.rows[args_.run.first_row + min(line, last_line_) / group_].position;
  }
  __device__ size_t head_index(int line) const {  // in [rows][heads]
    const int clamped = min(line_of(line), last_line_);
    return static_cast<size_t>(clamped / group_) * shape_.heads + blockIdx.y * group_ + clamped % group_;
  }
  __device__ size_t split_index(int line) const {
    return static_cast<size_t>(blockIdx.z) * args_.run.rows * shape_.heads + head_index(line);
  }
  __device__ float* weighted(int line) const {
    return args_.softmax.weighted + split_index(line) * kHeadSize + first_dimension();
  }

  const WaveArgs& args_;
  const AttentionShape& shape_;
  int group_;
  int last_line_;
  int block_line_;
  size_t list_;
  int first_position_;
  int first_common_;  // from here to first_position_, all lines see all
};

}  // namespace tidepool::cuda

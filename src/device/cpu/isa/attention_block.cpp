#include <algorithm>
#include <cmath>

#include "device/cpu/isa/attention_tokens.h"

// Scores and weighted values are both small matrix products over a block widened to f32. Each of their elements is one
// chain of multiply-adds, whatever the number of queries.
namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

// out = out * keep + factors times a matrix. Only with kAdds are `out` and `keep` read.
struct ProductRow {
  const float* factors;
  float* out;
  float keep;
};

template <size_t kStride, int kColumnMultiple, bool kAdds>
struct Product {
  const float* matrix;  // [depth][kStride]
  int depth;
  int columns;

  template <int kRows, int kVectors>
  void band(const ProductRow* rows, size_t column) const {
    Floats sums[kRows][kVectors];
    for (int r = 0; r < kRows; ++r) {
      for (size_t v = 0; v < kVectors; ++v)
        sums[r][v] = kAdds ? load(rows[r].out + column + v * kLanes) * rows[r].keep : Floats{};
    }
    const float* line = matrix + column;
#pragma GCC unroll 2
    for (size_t i = 0; i < static_cast<size_t>(depth); ++i, line += kStride) {
      for (int r = 0; r < kRows; ++r) {
        const Floats factor = broadcast(rows[r].factors[i]);
        for (size_t v = 0; v < kVectors; ++v) sums[r][v] = fma(factor, load(line + v * kLanes), sums[r][v]);
      }
    }
    for (int r = 0; r < kRows; ++r) {
      float* out = rows[r].out + column;
      for (size_t v = 0; v < kVectors; ++v) store(out + v * kLanes, sums[r][v]);
    }
  }

  // Takes whole bands of kRows, and leaves the rest to the instance of that size.
  template <int kRows = kBandRows>
  void run(const ProductRow* rows, int count) const {
    constexpr int kVectors = band_vectors(kRows, kColumnMultiple);
    const int whole = count - count % kRows;
    for (int column = 0; whole > 0 && column < columns; column += kVectors * kLanes) {
      for (int r = 0; r < whole; r += kRows) band<kRows, kVectors>(rows + r, column);
    }
    if constexpr (kRows > 1) run<kRows - 1>(rows + whole, count - whole);
  }
};

// Returns the query's largest score so far.
float mask_scores(const Query& query, int first_position, float* scores, float peak) {
  if (query.first_visible > first_position || query.last_visible < first_position + kBlockTokens - 1) {
    for (int t = 0; t < kBlockTokens; ++t) {
      if (first_position + t < query.first_visible || first_position + t > query.last_visible) scores[t] = -INFINITY;
    }
  }
  Floats peaks = broadcast(peak);
  for (int t = 0; t < kBlockTokens; t += kLanes) peaks = max(peaks, load(scores + t));
  return reduce_max(peaks);
}

// Turns scores into weights, and returns the factor by which the weighted values so far must shrink.
float weigh(float peak, float* scores, Softmax& softmax) {
  Floats sums{};
  for (int t = 0; t < kBlockTokens; t += kLanes) {
    // Weights this small change no sum, and their products would be subnormal, which is slow.
    const Floats gap = load(scores + t) - peak;
    const Floats weights = gap < -60.0F ? Floats{} : exp_in_range(gap);
    store(scores + t, weights);
    sums += weights;
  }
  const float shrink = peak == softmax.max ? 1 : exp(broadcast(softmax.max - peak))[0];
  softmax.max = peak;
  softmax.sum = softmax.sum * shrink + reduce_sum(sums);
  return shrink;
}

// `keys` is scratch space for read_keys().
void score_block(const AttentionShape& shape, const TokenBlock& block, const Query* queries, int count, float* keys,
                 float (*scores)[kBlockTokens]) {
  ProductRow rows[kMaxTileQueries];
  read_keys(shape, block, keys);
  for (int q = 0; q < count; ++q) rows[q] = {queries[q].values, scores[q]};
  Product<kBlockTokens, kBlockTokens, false>{keys, shape.head_size, kBlockTokens}.run(rows, count);
  for (int t = 0; t < kBlockTokens; t += kLanes) {
    const float cap = shape.score_cap;
    for (int q = 0; q < count && cap > 0; ++q)
      store(scores[q] + t, cap - 2 * cap / (1.0F + exp(load(scores[q] + t) * (2 / cap))));
    const float log_weight = block.log_weights[t / kPageTokens];
    for (int q = 0; q < count && log_weight != 0; ++q) store(scores[q] + t, load(scores[q] + t) + log_weight);
  }
}

// The mean keys of kBlockTokens chunks as read_keys() lays out tokens. Those from `end` on repeat the last.
void read_means(const ChooseBlocksArgs& args, int sequence, int kv_head, int first, int end, float* out) {
  const AttentionShape& shape = args.kv.shape;
  for (int t = 0; t < kBlockTokens; ++t) {
    const size_t id = chunk_id(args.kv, sequence, std::min(first + t, end - 1) * kChunkPages);
    const uint16_t* mean = args.means + (id * shape.kv_heads + kv_head) * shape.head_size;
    for (int i = 0; i < shape.head_size; i += kLanes) {
      const Floats values = load_f16(mean + i);
      for (int lane = 0; lane < kLanes; ++lane) out[(i + lane) * kBlockTokens + t] = values[lane];
    }
  }
}

void add_shares(float* scores, int count, float* masses) {
  const int padded = round_up(count, kLanes);
  std::fill(scores + count, scores + padded, -INFINITY);
  Floats peaks = broadcast(-INFINITY);
  for (int i = 0; i < padded; i += kLanes) peaks = max(peaks, load(scores + i));
  const float peak = reduce_max(peaks);
  Floats sums{};
  for (int i = 0; i < padded; i += kLanes) {
    store(scores + i, exp(load(scores + i) - peak));
    sums += load(scores + i);
  }
  const Floats inverse = broadcast(1 / reduce_sum(sums));
  for (int i = 0; i < padded; i += kLanes) store(masses + i, fma(load(scores + i), inverse, load(masses + i)));
}

}  // namespace

void weigh_means(const ChooseBlocksArgs& args, int sequence, const QueryBlock& block, int kv_head, float* scores,
                 size_t stride, float* masses) {
  const AttentionShape& shape = args.kv.shape;
  const int group = shape.group();
  alignas(64) float keys[kBlockTokens * kMaxHeadSize];
  ProductRow rows[kMeanQueries];
  for (int first = 0; first < block.rows * group; first += kMeanQueries) {
    const int count = std::min(kMeanQueries, block.rows * group - first);
    for (int chunk = 0; chunk < block.own_chunk; chunk += kBlockTokens) {
      read_means(args, sequence, kv_head, chunk, block.own_chunk, keys);
      for (int q = 0; q < count; ++q) {
        const size_t head =
            (block.first_row + (first + q) / group) * shape.heads + kv_head * group + (first + q) % group;
        rows[q] = {args.queries + head * shape.head_size, scores + q * stride + chunk};
      }
      Product<kBlockTokens, kBlockTokens, false>{keys, shape.head_size, kBlockTokens}.run(rows, count);
    }
    for (int q = 0; q < count; ++q) add_shares(scores + q * stride, block.own_chunk, masses);
  }
}

void weigh_block(const AttentionShape& shape, const TokenBlock& block, const Query* queries, int count, float* log_sums,
                 float* shares) {
  alignas(64) float keys[kBlockTokens * kMaxHeadSize];
  alignas(64) float scores[kMaxTileQueries][kBlockTokens];
  score_block(shape, block, queries, count, keys, scores);
  for (int q = 0; q < count; ++q) {
    const float peak = mask_scores(queries[q], block.first_position, scores[q], log_sums[q]);
    Softmax softmax;
    softmax.max = log_sums[q];
    softmax.sum = 1;
    weigh(shares == nullptr ? peak : log_sums[q], scores[q], softmax);
    if (shares == nullptr) log_sums[q] = peak + std::log(softmax.sum);
    for (int t = 0; t < kBlockTokens && shares != nullptr; t += kLanes)
      store(shares + t, load(shares + t) + load(scores[q] + t));
  }
}

void attend_block(const AttentionShape& shape, const TokenBlock& block, const Query* queries, int count,
                  Softmax* softmaxes) {
  constexpr int kSmallestHead = 64;
  alignas(64) float tokens[kBlockTokens * kValueStride];
  alignas(64) float scores[kMaxTileQueries][kBlockTokens];
  float peaks[kMaxTileQueries];
  ProductRow rows[kMaxTileQueries];

  score_block(shape, block, queries, count, tokens, scores);
  for (int q = 0; q < count; ++q) peaks[q] = mask_scores(queries[q], block.first_position, scores[q], softmaxes[q].max);
  for (int q = 0; q < count; ++q)
    rows[q] = {scores[q], softmaxes[q].weighted, weigh(peaks[q], scores[q], softmaxes[q])};

  read_values(shape, block, tokens);
  Product<kValueStride, kSmallestHead, true>{tokens, kBlockTokens, shape.head_size}.run(rows, count);
}

void merge_softmax(Softmax& total, const Softmax& part, int head_size) {
  const float peak = std::max(total.max, part.max);
  const Floats keep = exp(broadcast(total.max - peak));
  const Floats add = exp(broadcast(part.max - peak));
  for (int i = 0; i < head_size; i += kLanes)
    store(total.weighted + i, load(total.weighted + i) * keep + load(part.weighted + i) * add);
  total.sum = total.sum * keep[0] + part.sum * add[0];
  total.max = peak;
}

void write_result(const AttendArgs& args, int row, int head, const Softmax& total) {
  const AttentionShape& shape = args.kv.shape;
  const int size = shape.head_size;
  float* out = args.out + (static_cast<size_t>(row) * shape.heads + head) * size;
  for (int i = 0; i < size; i += kLanes) store(out + i, load(total.weighted + i) / total.sum);
  if (shape.rotates_values()) rotate_back(size, out);
  if (!args.projections.gated) return;
  const float* gate =
      args.projections.data + static_cast<size_t>(row) * args.projections.row_size(shape) + (2 * head + 1) * size;
  for (int i = 0; i < size; i += kLanes) store(out + i, load(out + i) / (1.0F + exp(-load(gate + i))));
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA

#include <algorithm>
#include <cmath>

#include "device/cpu/attention/attention_kernels.h"
#include "device/cpu/isa/byte_dot.h"

namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

constexpr int kPageVectors = kPageTokens / kLanes;
constexpr int kMaxWords = kMaxCodeBits / 32;

// A query in int8, ordered to meet (word >> bit) & 0x01010101: codes[32 w + 4 bit + j] is value 32 w + 8 j + bit.
struct RoundedQuery {
  int8_t codes[kMaxCodeBits];
  float unit;  // an int8 step
  float total;
};

RoundedQuery round_query(const float* query, const AttentionShape& shape) {
  const int size = shape.head_size;
  float largest = 0;
  for (int i = 0; i < size; ++i) largest = fmaxf(largest, fabsf(query[i]));
  const float inverse = largest > 0 ? 127 / largest : 0;
  RoundedQuery rounded{.unit = largest / 127};
  for (int i = 0; i < head_index(shape).code_bits; ++i) {
    const float value = rintf(query[i % size] * plane_share(i / size) * inverse);
    rounded.codes[i / 32 * 32 + i % 8 * 4 + i % 32 / 8] = static_cast<int8_t>(value);
    rounded.total += value;
  }
  return rounded;
}

// For each query, the sum of its codes where a key's sign is positive. words: [word][kPageTokens]
void sum_positives(const RoundedQuery* queries, int group, const int32_t* words, int word_count,
                   Ints (*positives)[kPageVectors]) {
  for (int w = 0; w < word_count; ++w) {
    for (int v = 0; v < kPageVectors; ++v) {
      Ints signs[8];
      for (int bit = 0; bit < 8; ++bit)
        signs[bit] = load<Ints>(words + w * kPageTokens + v * kLanes) >> bit & 0x01010101;
      for (int g = 0; g < group; ++g)
        positives[g][v] =
            (w == 0 ? Ints{} : positives[g][v]) + byte_dot<1, 8>(signs, queries[g].codes + 32 * w, Ints{});
    }
  }
}

using PageScores = Floats[kPageVectors];

// Of each query with `count` codes from `first` on. Further lanes repeat the last.
void score_codes(const RoundedQuery* queries, int group, HeadIndex layout, const uint8_t* index, int first, int count,
                 PageScores* scores) {
  const int word_count = layout.code_bits / 32;
  alignas(64) int32_t words[kMaxWords * kPageTokens];
  alignas(64) float scales[kPageTokens];
  for (int lane = 0; lane < kPageTokens; ++lane) {
    const int code = first + std::min(lane, count - 1);
    for (int w = 0; w < word_count; ++w)
      words[w * kPageTokens + lane] = load<int32_t>(index + code * layout.code_bytes() + 4 * w);
    scales[lane] = index_scale(index[layout.scales_offset() + code]);
  }
  Ints positives[kMaxGroup][kPageVectors];
  sum_positives(queries, group, words, word_count, positives);
  for (int g = 0; g < group; ++g) {
    for (int v = 0; v < kPageVectors; ++v)
      scores[g][v] = (to_floats(positives[g][v] * 2) - queries[g].total) * queries[g].unit * load(scales + v * kLanes);
  }
}

float log_mass(const PageScores& scores) {
  Floats peaks = broadcast(-INFINITY);
  for (const Floats score : scores) peaks = max(peaks, score);
  const float peak = reduce_max(peaks);
  Floats sums{};
  for (const Floats score : scores) sums += exp(score - peak);
  return peak + logf(reduce_sum(sums));
}

}  // namespace

void estimate_pages(const ChooseArgs& args, int row, int kv_head, int first_page, int pages, float* log_masses,
                    size_t stride) {
  const AttentionShape& shape = args.kv.shape;
  const HeadIndex layout = head_index(shape);
  const int sequence = args.batch.spans[args.batch.rows[row].span].sequence;
  const int group = shape.group();
  RoundedQuery queries[kMaxGroup];
  for (int g = 0; g < group; ++g) {
    const size_t head = static_cast<size_t>(row) * shape.heads + kv_head * group + g;
    queries[g] = round_query(args.queries + head * shape.head_size, shape);
  }
  PageScores of_centre[kMaxGroup];
  PageScores scores[kMaxGroup];
  for (int i = 0, page = first_page; i < pages; ++i, ++page) {
    const uint8_t* index = index_of_page(args.kv, sequence, kv_head, page);
    if (i == 0 || page % kChunkPages == 0) {
      if (i + kChunkPages < pages)
        prefetch(index_of_page(args.kv, sequence, kv_head, page + kChunkPages), layout.bytes());
      score_codes(queries, group, layout, index, kChunkTokens, kCentreCodes, of_centre);
    }
    score_codes(queries, group, layout, index, page % kChunkPages * kPageTokens, kPageTokens, scores);
    for (int g = 0; g < group; ++g) {
      float mass = log_mass(scores[g]);
      for (int code = 0; code < kCentreCodes; ++code) mass += of_centre[g][0][code];
      log_masses[g * stride + i] = mass;
    }
  }
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA

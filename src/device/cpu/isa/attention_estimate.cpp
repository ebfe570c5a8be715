#include <algorithm>
#include <cmath>

#include "device/cpu/attention/attention_kernels.h"
#include "device/cpu/isa/byte_dot.h"

namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

constexpr int kPageVectors = kPageTokens / kLanes;
constexpr int kMaxBits = std::max(kMaxCodeBits, kMaxHeadSize);
constexpr int kMaxWords = kMaxBits / 32;

// A query in int8, ordered to meet (word >> bit) & 0x01010101: codes[32 w + 4 bit + j] is value 32 w + 8 j + bit.
struct RoundedQuery {
  int8_t codes[kMaxBits];
  float unit;  // the score of one int8 step times one sign
  float total;
};

RoundedQuery round_query(const float* query, const AttentionShape& shape, float key_magnitude) {
  const int size = shape.head_size;
  float largest = 0;
  for (int i = 0; i < size; ++i) largest = fmaxf(largest, fabsf(query[i]));
  const float inverse = largest > 0 ? 127 / largest : 0;
  RoundedQuery rounded{.unit = largest / 127 * (first_plane_weight(shape.index_bits) * key_magnitude)};
  for (int i = 0; i < shape.code_bits(); ++i) {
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

float log_mass(const RoundedQuery& query, const Ints* positives) {
  Floats scores[kPageVectors];
  Floats peaks = broadcast(-INFINITY);
  for (int v = 0; v < kPageVectors; ++v) {
    scores[v] = (to_floats(positives[v] * 2) - query.total) * query.unit;
    peaks = max(peaks, scores[v]);
  }
  const float peak = reduce_max(peaks);
  Floats sums{};
  for (const Floats score : scores) sums += exp(score - peak);
  return peak + logf(reduce_sum(sums));
}

}  // namespace

void estimate_pages(const ChooseArgs& args, int row, int kv_head, int first_page, int pages, float* log_masses,
                    size_t stride) {
  const AttentionShape& shape = args.kv.shape;
  const int sequence = args.batch.spans[args.batch.rows[row].span].sequence;
  const int word_count = shape.code_bits() / 32;
  const int group = shape.group();
  RoundedQuery queries[kMaxGroup];
  for (int g = 0; g < group; ++g) {
    const size_t head = static_cast<size_t>(row) * shape.heads + kv_head * group + g;
    queries[g] =
        round_query(args.queries + head * shape.head_size, shape, args.key_magnitudes[row * shape.kv_heads + kv_head]);
  }
  for (int i = 0; i < pages; ++i) {
    const uint8_t* codes = page_codes(args.kv, sequence, kv_head, first_page + i);
    if (i + kChunkPages < pages)
      prefetch(page_codes(args.kv, sequence, kv_head, first_page + i + kChunkPages), kPageTokens * shape.code_bytes());
    alignas(64) int32_t words[kMaxWords * kPageTokens];
    for (int token = 0; token < kPageTokens; ++token) {
      for (int w = 0; w < word_count; ++w, codes += 4) words[w * kPageTokens + token] = load<int32_t>(codes);
    }
    Ints positives[kMaxGroup][kPageVectors];
    sum_positives(queries, group, words, word_count, positives);
    for (int g = 0; g < group; ++g) log_masses[g * stride + i] = log_mass(queries[g], positives[g]);
  }
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA

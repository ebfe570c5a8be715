#include <cmath>

#include "device/cpu/attention_kernels.h"
#include "device/cpu/isa/simd.h"

namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

constexpr int kPageVectors = kPageTokens / kLanes;
constexpr int kMaxWords = kMaxHeadSize / 32;

// A query in int8, ordered to meet (word >> bit) & 0x01010101: byte j of quads[8 * w + bit] is value 32 w + 8 j + bit.
struct RoundedQuery {
  int32_t quads[kMaxHeadSize / 4];
  float unit;  // the score of one int8 step times one sign
  float total;
};

RoundedQuery round_query(const float* query, int size, float key_magnitude) {
  float largest = 0;
  for (int i = 0; i < size; ++i) largest = fmaxf(largest, fabsf(query[i]));
  const float inverse = largest > 0 ? 127 / largest : 0;
  RoundedQuery rounded{.unit = largest / 127 * key_magnitude};
  auto* bytes = reinterpret_cast<int8_t*>(rounded.quads);
  for (int i = 0; i < size; ++i) {
    const float value = rintf(query[i] * inverse);
    bytes[i / 32 * 32 + i % 8 * 4 + i % 32 / 8] = static_cast<int8_t>(value);
    rounded.total += value;
  }
  return rounded;
}

// words: [word][kPageTokens]
float log_mass(const RoundedQuery& query, const int32_t* words, int word_count) {
  Ints positives[kPageVectors] = {};
  for (int w = 0; w < word_count; ++w) {
    for (int bit = 0; bit < 8; ++bit) {
      for (int v = 0; v < kPageVectors; ++v) {
        const Ints signs = load<Ints>(words + w * kPageTokens + v * kLanes) >> bit & 0x01010101;
        positives[v] = dot4(positives[v], signs, broadcast(query.quads[8 * w + bit]));
      }
    }
  }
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
  const int word_count = shape.head_size / 32;
  RoundedQuery queries[kMaxGroup];
  for (int g = 0; g < shape.group(); ++g) {
    const size_t head = static_cast<size_t>(row) * shape.heads + kv_head * shape.group() + g;
    queries[g] = round_query(args.queries + head * shape.head_size, shape.head_size,
                             args.key_magnitudes[row * shape.kv_heads + kv_head]);
  }
  for (int i = 0; i < pages; ++i) {
    const uint8_t* codes = page_codes(args.kv, sequence, kv_head, first_page + i);
    alignas(64) int32_t words[kMaxWords * kPageTokens];
    for (int token = 0; token < kPageTokens; ++token) {
      for (int w = 0; w < word_count; ++w, codes += 4) words[w * kPageTokens + token] = load<int32_t>(codes);
    }
    for (int g = 0; g < shape.group(); ++g) log_masses[g * stride + i] = log_mass(queries[g], words, word_count);
  }
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA

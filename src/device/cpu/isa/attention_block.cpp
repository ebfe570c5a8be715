#include <cmath>

#include "device/cpu/attention_kernels.h"
#include "device/cpu/isa/simd.h"

// Queries go in pairs, which halves the loads. An odd one is paired with itself, so all take the same path.
namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

void read_token(Plane plane, const std::byte* data, int token, float* out) {
  const auto* codes = reinterpret_cast<const uint8_t*>(data) + token * plane.code_bytes_per_token();
  if (plane.type == KvType::f16) {
    for (int i = 0; i < plane.head_size; i += kLanes) store(out + i, load_f16(codes + 2 * i));
    return;
  }
  const std::byte* scales = data + plane.scales_offset() + 2 * token * plane.scales_per_token();
  for (int b = 0; b < plane.scales_per_token(); ++b, out += kKvBlock) {
    const float scale = from_f16(load<uint16_t>(scales + 2 * b));
    if (plane.type == KvType::q8_0) {
      for (int i = 0; i < kKvBlock; i += kLanes) store(out + i, to_floats(load_i8(codes + b * kKvBlock + i)) * scale);
      continue;
    }
    for (int i = 0; i < kKvBlock / 2; i += kLanes) {
      const Ints bytes = load_i8(codes + b * kKvBlock / 2 + i);
      store(out + i, to_floats((bytes & 15) - 8) * scale);
      store(out + i + kKvBlock / 2, to_floats((bytes >> 4 & 15) - 8) * scale);
    }
  }
}

// out: [kBlockTokens][head_size]
void read_block(Plane plane, int offset, const TokenBlock& block, float* out) {
  for (const TokenBlock::Place& place : block.places) {
    if (place.page != nullptr) {
      read_token(plane, place.page + offset, place.token, out);
    } else {
      std::memset(out, 0, plane.head_size * sizeof(float));
    }
    out += plane.head_size;
  }
}

void score_pair(const float* keys, int size, const float* a, const float* b, float* scores_a, float* scores_b) {
  for (int token = 0; token < kBlockTokens; token += 4, keys += 4 * size) {
    Floats products[8] = {};
    for (int i = 0; i < size; i += kLanes) {
      for (int t = 0; t < 4; ++t) {
        const Floats key = load(keys + t * size + i);
        products[t] = fma(load(a + i), key, products[t]);
        products[t + 4] = fma(load(b + i), key, products[t + 4]);
      }
    }
    float sums[8];
    sum8(products, sums);
    std::memcpy(scores_a + token, sums, sizeof sums / 2);
    std::memcpy(scores_b + token, sums + 4, sizeof sums / 2);
  }
}

// Turns scores into weights, and returns the factor by which the weighted values so far must shrink.
float weigh(const Query& query, int first_position, float* scores, Softmax& softmax) {
  if (query.first_visible > first_position || query.last_visible < first_position + kBlockTokens - 1) {
    for (int t = 0; t < kBlockTokens; ++t) {
      if (first_position + t < query.first_visible || first_position + t > query.last_visible) scores[t] = -INFINITY;
    }
  }
  Floats peaks = broadcast(softmax.max);
  for (int t = 0; t < kBlockTokens; t += kLanes) peaks = max(peaks, load(scores + t));
  const float peak = reduce_max(peaks);
  Floats sums{};
  for (int t = 0; t < kBlockTokens; t += kLanes) {
    // Weights this small change no sum, and their products would be subnormal, which is slow.
    const Floats gap = load(scores + t) - peak;
    const Floats weights = gap < -60.0F ? Floats{} : exp(gap);
    store(scores + t, weights);
    sums += weights;
  }
  const float shrink = peak == softmax.max ? 1 : exp(broadcast(softmax.max - peak))[0];
  softmax.max = peak;
  softmax.sum = softmax.sum * shrink + reduce_sum(sums);
  return shrink;
}

struct Weighted {
  const float* weights;
  float shrink;
  float* total;
};

void add_values_pair(const float* values, int size, const Weighted& a, const Weighted& b) {
  for (int i = 0; i < size; i += 4 * kLanes) {
    Floats sums_a[4];
    Floats sums_b[4];
    for (int v = 0; v < 4; ++v) {
      sums_a[v] = load(a.total + i + v * kLanes) * a.shrink;
      sums_b[v] = load(b.total + i + v * kLanes) * b.shrink;
    }
    for (int t = 0; t < kBlockTokens; ++t) {
      for (int v = 0; v < 4; ++v) {
        const Floats value = load(values + t * size + i + v * kLanes);
        sums_a[v] = fma(broadcast(a.weights[t]), value, sums_a[v]);
        sums_b[v] = fma(broadcast(b.weights[t]), value, sums_b[v]);
      }
    }
    for (int v = 0; v < 4; ++v) {
      store(a.total + i + v * kLanes, sums_a[v]);
      store(b.total + i + v * kLanes, sums_b[v]);
    }
  }
}

}  // namespace

void attend_block(const AttentionShape& shape, const TokenBlock& block, const Query* queries, int count,
                  Softmax* softmaxes) {
  alignas(64) float tokens[kBlockTokens * kMaxHeadSize];
  alignas(64) float scores[kMaxTileQueries][kBlockTokens];
  Weighted weighted[kMaxTileQueries];
  const auto partner = [count](int q) { return q + 1 < count ? q + 1 : q; };

  read_block(shape.keys(), 0, block, tokens);
  for (int q = 0; q < count; q += 2) {
    score_pair(tokens, shape.head_size, queries[q].values, queries[partner(q)].values, scores[q], scores[partner(q)]);
  }
  for (int q = 0; q < count; ++q) {
    weighted[q] = {scores[q], weigh(queries[q], block.first_position, scores[q], softmaxes[q]), softmaxes[q].weighted};
  }
  read_block(shape.values(), shape.keys().bytes(), block, tokens);
  for (int q = 0; q < count; q += 2) add_values_pair(tokens, shape.head_size, weighted[q], weighted[partner(q)]);
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA

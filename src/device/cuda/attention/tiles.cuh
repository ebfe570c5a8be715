#pragma once

#include "device/attention_ops.h"
#include "device/cuda/attention/kv_codecs.cuh"
#include "device/cuda/runtime/context.cuh"

// What the kernels for prompt rows and for generated rows share. A sum does not depend on the order of its terms, so
// dimensions and tokens go to whichever places of an mma let a lane read whole octets. Here g = lane / 4 and
// t = lane % 4. Scores are kept as logarithms to base 2.
namespace tidepool::cuda {

inline constexpr float kNoScore = -1e30F;  // the peak of an empty softmax; finite, so that differences are too

// cap * tanh(score / cap), where the score and the result are to base 2 and the cap is not.
__device__ inline float capped(float score, float cap) {
  return cap * kLog2E * (1 - __fdividef(2, 1 + fast_exp2(fminf(score * __fdividef(2, cap), 64))));
}

// Keys and queries: of each block of 32 dimensions a lane holds octet t, which feeds two mmas.
__device__ inline void load_query_octet(const float* query, int block, float (&values)[kOctet]) {
  load_floats(query + lane_index() % 4 * kOctet + block * kKvBlock, values);
}

// Values: of each slice of 64 dimensions a lane holds octet g of four tokens.
inline constexpr int kSliceSize = 8 * kOctet;

__device__ inline int value_token(int i) { return lane_index() % 4 + 4 * i; }

// Fragment j pairs the first two tokens (x, y) and the last two (z, w), in dimensions 2j (x, z) and 2j + 1 (y, w) of
// the octet. Tokens from `written` on become zero, since a weight of zero would not silence a NaN.
template <KvType kType>
__device__ void value_fragments(const PlaneView& plane, int slice, uint4 (&fragments)[4], int written = kPageTokens) {
  uint4 octets[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    octets[i] = read_octet<kType>(plane, value_token(i), 2 * slice + lane_index() / 16, lane_index() / 4 % 4);
    if (written < kPageTokens && value_token(i) >= written) octets[i] = {};
  }
  const auto interleave = [](uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    return uint4{__byte_perm(a, b, 0x5410), __byte_perm(a, b, 0x7632), __byte_perm(c, d, 0x5410),
                 __byte_perm(c, d, 0x7632)};
  };
  fragments[0] = interleave(octets[0].x, octets[1].x, octets[2].x, octets[3].x);
  fragments[1] = interleave(octets[0].y, octets[1].y, octets[2].y, octets[3].y);
  fragments[2] = interleave(octets[0].z, octets[1].z, octets[2].z, octets[3].z);
  fragments[3] = interleave(octets[0].w, octets[1].w, octets[2].w, octets[3].w);
}

// The softmaxes of some rows, each in several parts that cover different keys.
struct SplitSoftmax {
  float* weighted = nullptr;  // [splits][rows][heads][head_size], relative to 2^peak; may be the rows' own output
  float2* totals = nullptr;   // [splits][rows][heads]: the peak, and the sum of weights relative to it
  int* used = nullptr;        // [rows][kv_heads]: splits that were written; null if all were
  int splits = 1;
  int first_row = 0;
  int rows = 0;
};

// Merges the parts in a fixed order, applies the gate and writes the rows' output.
void finish_softmax(const Context& context, const AttendArgs& args, const SplitSoftmax& softmax);

}  // namespace tidepool::cuda

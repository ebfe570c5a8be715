#pragma once

#include "device/cpu/isa/simd.h"

namespace tidepool::cpu::TIDEPOOL_ISA {

// Exact sums of products of int16, of which each lane of an operand holds two.
struct PairSums {
#if defined(__ARM_FEATURE_DOTPROD)
  void add(Ints a, Ints b) {
    low = vmlal_s16(low, vget_low_s16(int16x8_t(a)), vget_low_s16(int16x8_t(b)));
    high = vmlal_high_s16(high, int16x8_t(a), int16x8_t(b));
  }
  Ints total() const { return vpaddq_s32(low, high); }

  int32x4_t low;
  int32x4_t high;
#else
  void add(Ints a, Ints b) {
#if defined(__AVX512F__)
    sums = Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#elif defined(__AVXVNNI__)
    sums = Ints(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
#elif defined(__AVX2__)
    sums += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#else
    sums += (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
  }
  Ints total() const { return sums; }

  Ints sums;
#endif
};

}  // namespace tidepool::cpu::TIDEPOOL_ISA

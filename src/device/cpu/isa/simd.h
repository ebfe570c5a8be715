#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include <cstdint>
#include <cstring>

#include "base/half.h"

// The widest vectors of the instruction set being compiled for. Arithmetic uses the ordinary operators.
namespace tidepool::cpu::TIDEPOOL_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));

template <typename Vector = Floats>
inline Vector load(const void* from) {
  Vector value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename Vector>
inline void store(void* to, Vector value) {
  std::memcpy(to, &value, sizeof value);
}

inline Floats broadcast(float value) { return value - Floats{}; }
inline Ints broadcast(int32_t value) { return value - Ints{}; }
inline Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }

// fma: a * b + c. load_f16, load_i8: kLanes narrow values, widened.
// dot4: adds to each lane the four products of its unsigned and signed bytes; two such products must sum within int16.
// sum8: the sums of eight vectors, each by the same order of additions.
#if defined(__AVX2__)
inline float from_f16(uint16_t bits) { return _cvtsh_ss(bits); }
inline uint16_t to_f16(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }

#if defined(__AVX512F__)
inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats load_f16(const void* from) { return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from)); }
inline Ints load_i8(const void* from) { return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from))); }
inline Ints dot4(Ints sum, Ints u8, Ints i8) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(u8), __m512i(i8)));
}
inline __m256 fold_to_eight(Floats v) { return _mm512_extractf32x8_ps(v, 0) + _mm512_extractf32x8_ps(v, 1); }
#else
inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats load_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
inline Ints load_i8(const void* from) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
inline Ints dot4(Ints sum, Ints u8, Ints i8) {
  return sum + Ints(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(u8), __m256i(i8)), _mm256_set1_epi16(1)));
}
inline __m256 fold_to_eight(Floats v) { return v; }
#endif

inline void sum8(const Floats* v, float* out) {
  const auto pair = [v](int i) { return _mm256_hadd_ps(fold_to_eight(v[i]), fold_to_eight(v[i + 1])); };
  const __m256 low = _mm256_hadd_ps(pair(0), pair(2));
  const __m256 high = _mm256_hadd_ps(pair(4), pair(6));
  store(out, _mm256_blend_ps(low, high, 0xf0) + _mm256_permute2f128_ps(low, high, 0x21));
}
#else
inline float from_f16(uint16_t bits) { return f16_to_float(bits); }
inline uint16_t to_f16(float value) { return float_to_f16(value); }
inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

inline Floats load_f16(const void* from) {
  Floats value{};
  for (int i = 0; i < kLanes; ++i) value[i] = from_f16(load<uint16_t>(static_cast<const uint16_t*>(from) + i));
  return value;
}

inline Ints load_i8(const void* from) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Bytes>(from), Ints);
}

inline Ints dot4(Ints sum, Ints u8, Ints i8) {
  for (int shift = 0; shift < 32; shift += 8) sum += (u8 >> shift & 255) * (i8 << (24 - shift) >> 24);
  return sum;
}

inline void sum8(const Floats* v, float* out) {
  for (int i = 0; i < 8; ++i) out[i] = (v[i][0] + v[i][1]) + (v[i][2] + v[i][3]);
}
#endif

// Folds the upper half of the lanes onto the lower until one is left.
template <typename Combine>
inline float reduce(Floats value, Combine combine) {
  float lanes[kLanes];
  store(lanes, value);
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] = combine(lanes[i], lanes[i + half]);
  }
  return lanes[0];
}

inline float reduce_sum(Floats value) {
  return reduce(value, [](float a, float b) { return a + b; });
}

inline float reduce_max(Floats value) {
  return reduce(value, [](float a, float b) { return a > b ? a : b; });
}

// Within 3e-7 of e^x up to x = 88, where it levels off. Exactly 1 at 0, and exactly 0 below -87.
inline Floats exp(Floats x) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the lowest bits
  const Floats clamped = x > 88.0F ? broadcast(88.0F) : max(x, broadcast(-87.0F));
  const Floats rounded = fma(clamped, broadcast(1.44269504F), broadcast(kRounder));
  const Floats power = rounded - kRounder;
  const Floats rest = fma(power, broadcast(2.12194440e-4F), fma(power, broadcast(-0.693359375F), clamped));
  Floats series = broadcast(1.0F / 720);
  constexpr float kTerms[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F};
  for (const float term : kTerms) series = fma(series, rest, broadcast(term));
  const auto scale = Floats(((Ints(rounded) + 127) & 255) << 23);
  return x < -87.0F ? Floats{} : series * scale;
}

inline Floats silu(Floats x) { return x / (1.0F + exp(-x)); }

// `count` is a multiple of 32.
inline float sum_of_squares(const float* values, int count) {
  Floats even{};
  Floats odd{};
  for (const float* end = values + count; values < end; values += size_t{2} * kLanes) {
    even = fma(load(values), load(values), even);
    odd = fma(load(values + kLanes), load(values + kLanes), odd);
  }
  return reduce_sum(even + odd);
}

inline void prefetch(const void* from, size_t bytes) {
  for (size_t line = 0; line < bytes; line += 64) __builtin_prefetch(static_cast<const char*>(from) + line);
}

// For a loop that is reading `bytes` of a stream at `from`. The processor's own prefetcher stops at page borders.
inline void prefetch_ahead(const void* from, size_t bytes) { prefetch(static_cast<const char*>(from) + 4096, bytes); }

}  // namespace tidepool::cpu::TIDEPOOL_ISA

#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#include <cstdint>
#include <cstring>
#include <utility>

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
// For magnitudes under 2^22. The addition leaves the integer in the lowest bits.
inline Ints nearest(Floats value) { return Ints(value + 0x1.8p23F) - Ints(broadcast(0x1.8p23F)); }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
inline Floats abs(Floats value) { return Floats(Ints(value) & 0x7fffffff); }
inline Ints max(Ints a, Ints b) { return a > b ? a : b; }

// The finite f16 in the upper half of each lane.
inline Floats high_f16(Ints words) { return Floats(words >> 3 & ~0x70001fff) * 0x1p112F; }

// fma: a * b + c. load_f16, load_i8: kLanes narrow values, widened.
// load_quads: four words from each of the kLanes / 4 places that quad(i) gives. zip_low, zip_high: within every four
// lanes, the first or the last two of `a`, alternating with those of `b`.
#if defined(__AVX2__)
inline uint16_t to_f16(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }

#if defined(__AVX512F__)
inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats load_f16(const void* from) { return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from)); }
inline Ints load_i8(const void* from) { return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from))); }
inline Ints load_quads(auto quad) {
  const __m256i low = _mm256_setr_m128i(load<__m128i>(quad(0)), load<__m128i>(quad(1)));
  const __m256i high = _mm256_setr_m128i(load<__m128i>(quad(2)), load<__m128i>(quad(3)));
  return Ints(_mm512_maskz_inserti32x8(0xffff, _mm512_castsi256_si512(low), high, 1));
}
inline Ints zip_low(Ints a, Ints b) { return Ints(_mm512_maskz_unpacklo_epi32(0xffff, __m512i(a), __m512i(b))); }
inline Ints zip_high(Ints a, Ints b) { return Ints(_mm512_maskz_unpackhi_epi32(0xffff, __m512i(a), __m512i(b))); }
#else
inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats load_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
inline Ints load_i8(const void* from) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
inline Ints load_quads(auto quad) { return Ints(_mm256_setr_m128i(load<__m128i>(quad(0)), load<__m128i>(quad(1)))); }
inline Ints zip_low(Ints a, Ints b) { return Ints(_mm256_unpacklo_epi32(__m256i(a), __m256i(b))); }
inline Ints zip_high(Ints a, Ints b) { return Ints(_mm256_unpackhi_epi32(__m256i(a), __m256i(b))); }
#endif
#else
#if defined(__ARM_FEATURE_DOTPROD)
inline uint16_t to_f16(float value) { return vget_lane_u16(vreinterpret_u16_f16(vcvt_f16_f32(vdupq_n_f32(value))), 0); }
inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats load_f16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
#else
inline uint16_t to_f16(float value) { return float_to_f16(value); }
inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

inline Floats load_f16(const void* from) {
  using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
  const Ints halves = __builtin_convertvector(load<Halves>(from), Ints);
  return Floats(Ints(high_f16(halves << 16)) | (((halves & 0x7c00) == 0x7c00) & 0x7f800000));
}
#endif

inline Ints load_i8(const void* from) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Bytes>(from), Ints);
}

inline Ints load_quads(auto quad) { return load<Ints>(quad(0)); }
inline Ints zip_low(Ints a, Ints b) { return Ints{a[0], b[0], a[1], b[1]}; }
inline Ints zip_high(Ints a, Ints b) { return Ints{a[2], b[2], a[3], b[3]}; }
#endif

inline Ints load_u16(const void* from) {
  using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
  return __builtin_convertvector(load<Halves>(from), Ints);
}

inline Floats broadcast_f16(const void* from) {
  using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
  const Halves copies = load<uint16_t>(from) - Halves{};
  return load_f16(&copies);
}

// Folds the upper half of the lanes onto the lower until one is left.
template <typename Combine>
inline float reduce(Floats value, Combine combine) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  std::memcpy(quads, &value, sizeof value);
  for (int half = kLanes / 8; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) quads[i] = combine(quads[i], quads[i + half]);
  }
  const Quad pair = combine(quads[0], Quad{quads[0][2], quads[0][3], quads[0][2], quads[0][3]});
  return combine(pair[0], pair[1]);
}

inline float reduce_sum(Floats value) {
  return reduce(value, [](auto a, auto b) { return a + b; });
}

inline float reduce_max(Floats value) {
  return reduce(value, [](auto a, auto b) { return a > b ? a : b; });
}

// Every second lane of `a` and then of `b`, from lane kFirst on.
template <int kFirst, typename Vector>
inline Vector every_second(Vector a, Vector b) {
  return [&]<size_t... kLane>(std::index_sequence<kLane...>) {
    return Vector{(2 * kLane < kLanes ? a : b)[(2 * kLane + kFirst) % kLanes]...};
  }
  (std::make_index_sequence<kLanes>());
}

// Lane i of the result combines the lanes of values[i], which is far quicker than reducing each. Uses them up.
template <typename Vector>
inline Vector reduce_each(Vector (&values)[kLanes], auto combine) {
#pragma GCC unroll 4
  for (size_t count = kLanes / 2; count > 0; count /= 2) {
#pragma GCC unroll 8
    for (size_t i = 0; i < count; ++i) {
      const Vector a = values[2 * i];
      const Vector b = values[2 * i + 1];
      values[i] = combine(every_second<0>(a, b), every_second<1>(a, b));
    }
  }
  return values[0];
}

// Within 3e-7 of e^x for x from -87 to 88, and exactly 1 at 0.
inline Floats exp_in_range(Floats x) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the lowest bits
  const Floats rounded = fma(x, broadcast(1.44269504F), broadcast(kRounder));
  const Floats power = rounded - kRounder;
  const Floats rest = fma(power, broadcast(2.12194440e-4F), fma(power, broadcast(-0.693359375F), x));
  // Taylor's series, in pairs of terms to keep the chain of dependent steps short.
  const auto pair = [rest](float low, float high) { return fma(rest, broadcast(high), broadcast(low)); };
  const Floats square = rest * rest;
  const Floats upper = fma(square, broadcast(1.0F / 720), pair(1.0F / 24, 1.0F / 120));
  const Floats series = fma(fma(upper, square, pair(0.5F, 1.0F / 6)), square, 1.0F + rest);
  return series * Floats((Ints(rounded) + 127) << 23);
}

// Levels off above that range, and is exactly 0 below it.
inline Floats exp(Floats x) {
  return x < -87.0F ? Floats{} : exp_in_range(x > 88.0F ? broadcast(88.0F) : max(x, broadcast(-87.0F)));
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

// Matrix products keep the sums of a band of rows in registers: this many rows at most, each with this many vectors
// out of `columns`, a power of two.
inline constexpr int kBandRows = 6;

constexpr int band_vectors(int rows, int columns) {
  constexpr int kSumRegisters = kLanes == 16 ? 24 : 12;
  int vectors = columns / kLanes;
  while (rows * vectors > kSumRegisters) vectors /= 2;
  return vectors;
}

inline void prefetch(const void* from, size_t bytes) {
  for (size_t line = 0; line < bytes; line += 64) __builtin_prefetch(static_cast<const char*>(from) + line);
  asm volatile("");  // or GCC drops the calls to a function that only prefetches
}

// For a loop that is reading `bytes` of a stream at `from`. The processor's own prefetcher stops at page borders.
inline void prefetch_ahead(const void* from, size_t bytes) { prefetch(static_cast<const char*>(from) + 4096, bytes); }

}  // namespace tidepool::cpu::TIDEPOOL_ISA

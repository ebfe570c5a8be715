#pragma once

#include "device/cpu/isa/simd.h"
#include "format/tensor.h"

// Exact dot products of bytes, added to a sum. Each lane of codes[i] holds four codes of its own, for the inputs 4 * i
// to 4 * i + 3.
namespace tidepool::cpu::TIDEPOOL_ISA {

inline Ints broadcast_four(const int8_t* inputs) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return Ints(_mm256_set1_ps(load<float>(inputs)));  // on Zen 2 the integer form of this load is slower
#else
  return broadcast(load<int32_t>(inputs));
#endif
}

// Each byte of `nibbles`, as an index into the table.
inline Ints look_up(const NibbleLevels& table, Ints nibbles) {
#if defined(__AVX2__)
  const Ints copies = load_quads([&](int /*quad*/) { return table.data(); });
#if defined(__AVX512F__)
  return Ints(_mm512_shuffle_epi8(__m512i(copies), __m512i(nibbles)));
#else
  return Ints(_mm256_shuffle_epi8(__m256i(copies), __m256i(nibbles)));
#endif
#elif defined(__ARM_FEATURE_DOTPROD)
  return Ints(vqtbl1q_s8(vld1q_s8(table.data()), uint8x16_t(nibbles)));
#else
  auto bytes = load<NibbleLevels>(&nibbles);
  for (int8_t& byte : bytes) byte = table[byte];
  return load<Ints>(bytes.data());
#endif
}

#if defined(__AVX512F__) || defined(__AVXVNNI__)
// Whether codes of eight bits are signed. Narrower ones never are.
inline constexpr bool kSignedBytes = false;

template <int kBits, int kCount>
inline Ints byte_dot(const Ints* codes, const int8_t* inputs, Ints sum) {
  for (size_t i = 0; i < kCount; ++i) {
#if defined(__AVX512F__)
    sum = Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes[i]), __m512i(broadcast_four(inputs + 4 * i))));
#else
    sum = Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(codes[i]), __m256i(broadcast_four(inputs + 4 * i))));
#endif
  }
  return sum;
}
#elif defined(__ARM_FEATURE_DOTPROD)
inline constexpr bool kSignedBytes = true;

template <int kBits, int kCount>
inline Ints byte_dot(const Ints* codes, const int8_t* inputs, Ints sum) {
  for (size_t i = 0; i < kCount; ++i)
    sum = vdotq_s32(sum, int8x16_t(codes[i]), int8x16_t(broadcast_four(inputs + 4 * i)));
  return sum;
}
#else
inline constexpr bool kSignedBytes = true;

using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));

// pair_products: the sums of two neighbouring products. widen: the sums of two neighbouring shorts.
#if defined(__AVX2__)
template <int kBits>
inline Shorts pair_products(Ints codes, Ints inputs) {
  // The instruction wants one side unsigned, so signed codes hand their signs to the inputs.
  const auto a = __m256i(codes);
  const auto b = __m256i(inputs);
  return Shorts(kBits == 8 ? _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a))
                           : _mm256_maddubs_epi16(a, b));
}

inline Ints widen(Shorts sums) { return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))); }
#else
template <int kBits>
inline Shorts pair_products(Ints codes, Ints inputs) {
  return (Shorts(codes << 8) >> 8) * (Shorts(inputs << 8) >> 8) + (Shorts(codes) >> 8) * (Shorts(inputs) >> 8);
}

inline Ints widen(Shorts sums) { return (Ints(sums) << 16 >> 16) + (Ints(sums) >> 16); }
#endif

template <int kBits, int kCount>
inline Ints byte_dot(const Ints* codes, const int8_t* inputs, Ints sum) {
  // As many pairs of products as 16 bits hold are added before they are widened, which costs a multiplication.
  constexpr size_t kRun = kBits == 8 ? 1 : kBits < 4 ? kCount : 128 >> kBits;
  static_assert(kCount <= 8 && kCount % kRun == 0);
#pragma GCC unroll 8
  for (size_t first = 0; first < kCount; first += kRun) {
    Shorts run{};
#pragma GCC unroll 8
    for (size_t i = first; i < first + kRun; ++i) run += pair_products<kBits>(codes[i], broadcast_four(inputs + 4 * i));
    sum += widen(run);
  }
  return sum;
}
#endif

}  // namespace tidepool::cpu::TIDEPOOL_ISA

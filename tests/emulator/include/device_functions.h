#pragma once

#include <math.h>
#include <vector_types.h>

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "emulator/shared_memory.h"
#include "emulator/threads.h"
#include "emulator/warp.h"

// The keywords and built-in functions of CUDA C++ that the kernels use. What reads or writes memory is inline, so that
// it is compiled with the sanitizer.

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(...)

inline void __syncthreads() { tidepool::emulator::sync_block(/*predicate=*/false); }
inline int __syncthreads_or(int predicate) { return tidepool::emulator::sync_block(predicate != 0) ? 1 : 0; }
inline void __threadfence() {}

// The kernels only ever name all lanes, so the masks are ignored.
inline void __syncwarp() { tidepool::emulator::sync_warp(); }
inline unsigned __ballot_sync(unsigned /*lanes*/, bool predicate) { return tidepool::emulator::ballot(predicate); }

template <typename T>
T __shfl_sync(unsigned /*lanes*/, T value, int source_lane) {
  using Bits = std::conditional_t<sizeof(T) == sizeof(uint64_t), uint64_t, uint32_t>;
  return std::bit_cast<T>(static_cast<Bits>(tidepool::emulator::shuffle(std::bit_cast<Bits>(value), source_lane)));
}
template <typename T>
T __shfl_xor_sync(unsigned lanes, T value, int mask) {
  return __shfl_sync(lanes, value, tidepool::emulator::lane() ^ mask);
}
template <typename T>
T __shfl_up_sync(unsigned lanes, T value, int distance) {
  const int own = tidepool::emulator::lane();
  return __shfl_sync(lanes, value, own < distance ? own : own - distance);
}

// No other thread runs between a load and a store.
template <typename T>
T atomicExch(T* at, std::type_identity_t<T> value) {
  return std::exchange(*at, value);
}
template <typename T>
T atomicAdd(T* at, std::type_identity_t<T> value) {
  return std::exchange(*at, *at + value);
}
template <typename T>
T atomicMax(T* at, std::type_identity_t<T> value) {
  return std::exchange(*at, *at < value ? value : *at);
}
template <typename T>
T atomicCAS(T* at, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return std::exchange(*at, *at == expected ? value : *at);
}
inline unsigned atomicInc(unsigned* at, unsigned last) { return std::exchange(*at, *at >= last ? 0 : *at + 1); }

template <typename T>
T __ldca(const T* from) {
  return *from;
}
template <typename T>
T __ldcg(const T* from) {
  return *from;
}

// As in CUDA, an int that meets an unsigned becomes one, and a NaN loses to any number.
template <typename A, typename B, typename Both = std::common_type_t<A, B>>
Both min(A a, B b) {
  return static_cast<Both>(b) < static_cast<Both>(a) || a != a ? b : a;
}
template <typename A, typename B, typename Both = std::common_type_t<A, B>>
Both max(A a, B b) {
  return static_cast<Both>(b) > static_cast<Both>(a) || a != a ? b : a;
}

inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }

inline int __dp4a(int a, int b, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += static_cast<int8_t>(a >> shift) * static_cast<int8_t>(b >> shift);
  return sum;
}

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __popcll(unsigned long long bits) { return std::popcount(bits); }
inline int __clz(unsigned bits) { return std::countl_zero(bits); }
inline int __ffsll(unsigned long long bits) { return bits == 0 ? 0 : std::countr_zero(bits) + 1; }

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) << shift % 32 >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}
[[gnu::const]] unsigned __byte_perm(unsigned low, unsigned high, unsigned nibbles);

// These saturate, and make zero of a NaN.
[[gnu::const]] int __float2int_rn(float value);
[[gnu::const]] unsigned long long __float2ull_rn(float value);
[[gnu::const]] unsigned long long __double2ull_ru(double value);

inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fdividef(float a, float b) { return a / b; }
void sincospif(float half_turns, float* sine, float* cosine);

// The C library declares these names too.
#define __expf(x) expf(x)
#define __logf(x) logf(x)
#define rsqrtf(x) (1 / sqrtf(x))

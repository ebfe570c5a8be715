#pragma once

#include <vector_types.h>

#include <cstdint>

struct half {
  uint16_t bits;
};

struct alignas(4) half2 {
  half x, y;
};

[[gnu::const]] float __half2float(half value);
[[gnu::const]] half __float2half(float value);
[[gnu::const]] half2 __floats2half2_rn(float low, float high);
[[gnu::const]] float2 __half22float2(half2 pair);
[[gnu::const]] half2 __habs2(half2 pair);
[[gnu::const]] half2 __hsub2(half2 a, half2 b);
[[gnu::const]] half2 __hmul2(half2 a, half2 b);
[[gnu::const]] half2 __hfma2(half2 a, half2 b, half2 c);

inline half2 operator-(half2 a, half2 b) { return __hsub2(a, b); }
inline half2 operator*(half2 a, half2 b) { return __hmul2(a, b); }

inline half __float2half_rn(float value) { return __float2half(value); }
inline half2 __float2half2_rn(float value) { return __floats2half2_rn(value, value); }
inline float __low2float(half2 pair) { return __half2float(pair.x); }
inline float __high2float(half2 pair) { return __half2float(pair.y); }
inline half2 __half2half2(half value) { return {value, value}; }
inline half __low2half(half2 pair) { return pair.x; }
inline half __high2half(half2 pair) { return pair.y; }
inline half2 __low2half2(half2 pair) { return {pair.x, pair.x}; }
inline half2 __high2half2(half2 pair) { return {pair.y, pair.y}; }

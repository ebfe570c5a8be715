#include "emulator/half.h"

#include <cmath>
#include <functional>

namespace {

using tidepool::emulator::to_float;
using tidepool::emulator::to_half;

template <typename Operation, typename... Pairs>
half2 on_both(const Operation& operation, Pairs... pairs) {
  return {to_half(operation(to_float(pairs.x)...)), to_half(operation(to_float(pairs.y)...))};
}

}  // namespace

float __half2float(half value) { return to_float(value); }
half __float2half(float value) { return to_half(value); }
half2 __floats2half2_rn(float low, float high) { return {to_half(low), to_half(high)}; }
float2 __half22float2(half2 pair) { return {to_float(pair.x), to_float(pair.y)}; }

half2 __habs2(half2 pair) { return on_both(fabsf, pair); }
half2 __hsub2(half2 a, half2 b) { return on_both(std::minus(), a, b); }
half2 __hmul2(half2 a, half2 b) { return on_both(std::multiplies(), a, b); }

// The product of two halves is exact as a float.
half2 __hfma2(half2 a, half2 b, half2 c) {
  return on_both([](float x, float y, float z) { return x * y + z; }, a, b, c);
}

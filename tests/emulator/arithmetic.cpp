#include "emulator/arithmetic.h"

#include <device_functions.h>

#include <cmath>
#include <limits>
#include <numbers>

namespace tidepool::emulator {
namespace {

float flush_subnormal(float x) { return std::abs(x) < std::numeric_limits<float>::min() ? 0 : x; }

template <typename Integer>
Integer saturate(double whole) {
  using Limits = std::numeric_limits<Integer>;
  if (std::isnan(whole)) return 0;
  if (whole <= static_cast<double>(Limits::min())) return Limits::min();
  return whole >= static_cast<double>(Limits::max()) ? Limits::max() : static_cast<Integer>(whole);
}

}  // namespace

uint32_t permute(uint32_t low, uint32_t high, uint32_t nibbles) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, nibbles >>= 4) {
    const uint32_t byte = bytes >> 8 * (nibbles & 7) & 0xff;
    result |= ((nibbles & 8) == 0 ? byte : (byte >> 7) * 0xff) << 8 * i;
  }
  return result;
}

int add_dot(int sum, uint32_t first_shorts, uint32_t last_shorts, uint32_t bytes) {
  const uint64_t shorts = uint64_t{last_shorts} << 32 | first_shorts;
  for (int i = 0; i < 4; ++i) sum += static_cast<int16_t>(shorts >> 16 * i) * static_cast<uint8_t>(bytes >> 8 * i);
  return sum;
}

float fast_exp2(float x) { return flush_subnormal(std::exp2(x)); }
float fast_log2(float x) { return std::log2(flush_subnormal(x)); }

}  // namespace tidepool::emulator

using tidepool::emulator::saturate;

unsigned __byte_perm(unsigned low, unsigned high, unsigned nibbles) {
  return tidepool::emulator::permute(low, high, nibbles & 0x7777);
}

int __float2int_rn(float value) { return saturate<int>(std::rint(value)); }
unsigned long long __float2ull_rn(float value) { return saturate<unsigned long long>(std::rint(value)); }
unsigned long long __double2ull_ru(double value) { return saturate<unsigned long long>(std::ceil(value)); }

void sincospif(float half_turns, float* sine, float* cosine) {
  *sine = static_cast<float>(std::sin(std::numbers::pi * half_turns));
  *cosine = static_cast<float>(std::cos(std::numbers::pi * half_turns));
}

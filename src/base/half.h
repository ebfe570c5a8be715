#pragma once

#include <bit>
#include <cstdint>

// Portable conversions for the 16-bit float formats. They round to nearest even, as F16C and CUDA do.
namespace tidepool {

constexpr float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

constexpr uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return 0x7fff;  // rounding could carry a NaN into zero
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

constexpr float f16_to_float(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000U} << 16;
  const uint32_t shifted = uint32_t{bits & 0x7fffU} << 13;
  if ((bits & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | 0x7f800000 | shifted);
  const float magnitude =
      (bits & 0x7c00) == 0 ? static_cast<float>(bits & 0x3ff) * 0x1p-24F : std::bit_cast<float>(shifted + (112U << 23));
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(magnitude));
}

constexpr uint16_t float_to_f16(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000;
  const uint32_t bits = std::bit_cast<uint32_t>(value) & 0x7fffffff;
  if (bits >= 143U << 23) return static_cast<uint16_t>(sign | (bits > 0x7f800000 ? 0x7e00 : 0x7c00));
  // Adding one half leaves a subnormal's digits, rounded, in the lowest bits.
  if (bits < 113U << 23)
    return static_cast<uint16_t>(sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(bits) + 0.5F) & 0x7ff));
  return static_cast<uint16_t>(sign | (bits - (112U << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
}

}  // namespace tidepool

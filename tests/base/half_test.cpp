#include "base/half.h"

#include <gtest/gtest.h>

#include <cmath>

namespace tidepool {
namespace {

TEST(Half, EveryFiniteValueConvertsExactlyAndMidpointsRoundToEven) {
  for (uint16_t bits = 0; bits < 0x7c00; ++bits) {
    const int exponent = bits >> 10;
    const float value =
        std::ldexp(static_cast<float>((bits & 1023) + (exponent > 0 ? 1024 : 0)), std::max(exponent, 1) - 25);
    const float midpoint = value + std::ldexp(0.5F, std::max(exponent, 1) - 25);
    ASSERT_EQ(f16_to_float(bits), value);
    ASSERT_EQ(float_to_f16(-value), bits | 0x8000);
    ASSERT_EQ(float_to_f16(midpoint), bits + bits % 2);
  }
  EXPECT_TRUE(std::isnan(f16_to_float(float_to_f16(NAN))));
  EXPECT_EQ(f16_to_float(float_to_f16(1e9F)), INFINITY);
}

TEST(Half, NoNanBecomesANumberInBf16) {
  for (const uint32_t bits : {0x7fffffffU, 0xffffffffU, 0x7f800001U})
    EXPECT_TRUE(std::isnan(bf16_to_float(float_to_bf16(std::bit_cast<float>(bits)))));
}

}  // namespace
}  // namespace tidepool

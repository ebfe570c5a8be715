#pragma once

#include <cstdint>

namespace tidepool {

// How a GPU's tensor cores take the operands of products with several rows. A GeForce multiplies int8 at four times the
// rate of f16 with f32 sums. Under int8, each op still takes f16 wherever that is as quick or its accuracy needs it.
enum class Precision : uint8_t { int8, f16 };

}  // namespace tidepool

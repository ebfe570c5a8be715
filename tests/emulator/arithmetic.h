#pragma once

#include <cstdint>

// The instructions of ptx.cuh that work on one thread's registers.
namespace tidepool::emulator {

[[gnu::const]] uint32_t permute(uint32_t low, uint32_t high, uint32_t nibbles);
[[gnu::const]] int add_dot(int sum, uint32_t first_shorts, uint32_t last_shorts, uint32_t bytes);
[[gnu::const]] float fast_exp2(float x);
[[gnu::const]] float fast_log2(float x);

}  // namespace tidepool::emulator

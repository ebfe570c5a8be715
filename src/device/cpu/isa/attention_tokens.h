#pragma once

#include "device/cpu/attention/attention_kernels.h"
#include "device/cpu/isa/simd.h"

// Widens the keys or the values of a block to f32, with zeros for the tokens that have no page.
namespace tidepool::cpu::TIDEPOOL_ISA {

// One cache line more than a head, so that tokens do not compete for the same cache sets.
inline constexpr size_t kValueStride = kMaxHeadSize + 16;

// out: [head_size][kBlockTokens]
void read_keys(const AttentionShape& shape, const TokenBlock& block, float* out);
// out: [kBlockTokens][kValueStride]
void read_values(const AttentionShape& shape, const TokenBlock& block, float* out);

}  // namespace tidepool::cpu::TIDEPOOL_ISA

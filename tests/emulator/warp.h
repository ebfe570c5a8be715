#pragma once

#include <vector_types.h>

#include <cstdint>

// The instructions that a whole warp runs together. Each takes this lane's operands and returns its result.
namespace tidepool::emulator {

void sync_warp();
uint64_t shuffle(uint64_t value, int source_lane);
unsigned ballot(bool predicate);

// Four 8 x 8 matrices of halves, of which lane 8m + r brings row r of matrix m.
uint4 load_matrices(uint4 row);
uint4 load_matrices_transposed(uint4 row);

// c + a * b, in f16 with f32 sums or in int8 with int32 sums.
float4 mma_m16n8k8(float4 c, uint2 a, uint32_t b);
float4 mma_m16n8k16(float4 c, uint4 a, uint2 b);
int2 mma_m8n8k16(int2 c, uint32_t a, uint32_t b);
int4 mma_m16n8k32(int4 c, uint4 a, uint2 b);

}  // namespace tidepool::emulator

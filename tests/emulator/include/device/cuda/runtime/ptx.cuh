#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "emulator/arithmetic.h"
#include "emulator/async_copies.h"
#include "emulator/card.h"

// Stands in for src/device/cuda/runtime/ptx.cuh, which says what each function does.
namespace tidepool::cuda {

inline const bool kHasSm80 = emulator::card().capability >= 80;

template <int kThreads>
void named_barrier(int number) {
  emulator::sync_threads(number, kThreads);
}

inline void count_up(unsigned* counter) { ++*counter; }
inline unsigned read_count(const unsigned* counter) {
  emulator::yield_to_other_blocks();
  return *counter;
}

// These do nothing before sm_90, or change only speed.
inline void wait_for_earlier_kernels() {}
inline void let_next_kernel_start() {}
inline void prefetch_run(const void* /*from*/, int /*bytes*/) {}
inline void prefetch_to_l2(const void* /*address*/) {}
inline void prefetch_to_l1(const void* /*address*/) {}

inline uint32_t computed_here(uint32_t value) { return value; }
inline uint32_t and_or(uint32_t value, uint32_t mask, uint32_t other) { return (value & mask) | other; }
inline uint4 load_once(const uint4* from) { return *from; }
inline uint32_t load_once(const uint32_t* from) { return *from; }

using emulator::add_dot;
using emulator::fast_exp2;
using emulator::fast_log2;
using emulator::permute;

template <typename T, typename Vector>
void unpack(T (&out)[4], Vector four) {
  out[0] = four.x, out[1] = four.y, out[2] = four.z, out[3] = four.w;
}

inline void load_matrices(uint32_t (&out)[4], const void* row) {
  unpack(out, emulator::load_matrices(*static_cast<const uint4*>(row)));
}
inline void load_matrices_transposed(uint32_t (&out)[4], const void* row) {
  unpack(out, emulator::load_matrices_transposed(*static_cast<const uint4*>(row)));
}

inline void mma_m16n8k8(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  unpack(c, emulator::mma_m16n8k8({c[0], c[1], c[2], c[3]}, {a0, a1}, b));
}
inline void mma_m8n8k16(int& c0, int& c1, uint32_t a, uint32_t b) {
  const int2 sums = emulator::mma_m8n8k16({c0, c1}, a, b);
  c0 = sums.x, c1 = sums.y;
}
inline void mma_m16n8k16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  unpack(c, emulator::mma_m16n8k16({c[0], c[1], c[2], c[3]}, {a[0], a[1], a[2], a[3]}, {b0, b1}));
}
inline void mma_m16n8k32(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  unpack(c, emulator::mma_m16n8k32({c[0], c[1], c[2], c[3]}, {a[0], a[1], a[2], a[3]}, {b0, b1}));
}

// The old bytes are spoilt at once and the new ones come with the wait, so that whoever reads in between goes wrong.
inline void cp_async(void* shared, const void* global) {
  auto* to = static_cast<uint4*>(shared);
  emulator::async_copies().start(to, uint4(*static_cast<const uint4*>(global)));
  *to = {~0U, ~0U, ~0U, ~0U};
}
inline void cp_async_commit_group() { emulator::async_copies().commit(); }
template <int kPending>
void cp_async_wait_group() {
  emulator::async_copies().wait(kPending);
}

}  // namespace tidepool::cuda

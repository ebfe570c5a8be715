#pragma once

#include <utility>

#include "device/cpu/isa/simd.h"

namespace tidepool::cpu::TIDEPOOL_ISA {

// A table's word for each of kLanes indices, which lie four bytes apart. These are plain loads, since the instructions
// for gathering are no faster on AMD's processors, or on Intel's with current microcode.
template <typename Index>
Ints gather(const int32_t* table, const void* indices) {
  const auto at = [&](size_t lane) { return table + load<Index>(static_cast<const char*>(indices) + 4 * lane); };
#if defined(__AVX2__) && !defined(__AVX512F__)
  // A load into all lanes and a blend cost less than an insertion.
  const auto all = [&](size_t lane) { return _mm256_set1_ps(load<float>(at(lane))); };
  const auto two = [&](size_t lane) { return _mm256_blend_ps(all(lane), all(lane + 1), 0xaa); };
  const auto four = [&](size_t lane) { return _mm256_blend_ps(two(lane), two(lane + 2), 0xcc); };
  return Ints(_mm256_blend_ps(four(0), four(4), 0xf0));
#else
  return [&]<size_t... kLane>(std::index_sequence<kLane...>) { return Ints{*at(kLane)...}; }
  (std::make_index_sequence<kLanes>());
#endif
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA

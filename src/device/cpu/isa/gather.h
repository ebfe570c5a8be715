#pragma once

#include <array>
#include <utility>

#include "device/cpu/isa/simd.h"

namespace tidepool::cpu::TIDEPOOL_ISA {

// A table's words, or its pairs of words, for an index in each lane. These are plain loads, since the instructions for
// gathering are no faster on Intel's processors with current microcode.
struct Gather {
  const int32_t* table;

  Ints word(Ints indices) const {
    const Lanes at(indices);
    return [&]<size_t... kLane>(std::index_sequence<kLane...>) { return Ints{table[at[kLane]]...}; }
    (std::make_index_sequence<kLanes>());
  }

  std::array<Ints, 2> pair(Ints indices) const {
    using Pairs = int64_t __attribute__((vector_size(kLanes * 4)));
    const Lanes at(indices);
    // Each four lanes take their first two pairs from one vector and the others from a second.
    const auto pairs = [&]<size_t... kPair>(size_t first, std::index_sequence<kPair...>) {
      return Ints(Pairs{load<int64_t>(table + 2 * at[kPair / 2 * 4 + kPair % 2 + first])...});
    };
    const Ints a = pairs(0, std::make_index_sequence<kLanes / 2>());
    const Ints b = pairs(2, std::make_index_sequence<kLanes / 2>());
    return {zip_low(zip_low(a, b), zip_high(a, b)), zip_high(zip_low(a, b), zip_high(a, b))};
  }

 private:
  // Held in memory, from where a lane is cheaper to take than from a register.
  struct Lanes {
    explicit Lanes(Ints indices) : all(indices) { asm("" : "+m"(all)); }

    size_t operator[](size_t lane) const { return load<uint32_t>(reinterpret_cast<const char*>(&all) + 4 * lane); }

    Ints all;
  };
};

}  // namespace tidepool::cpu::TIDEPOOL_ISA

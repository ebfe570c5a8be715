#include "device/cpu/matmul/lattice_panel.h"

#include <cstring>
#include <map>
#include <vector>

#include "format/lattice_grids.h"

namespace tidepool::cpu {
namespace {

constexpr int nibble_shift(int value) { return value % 4 * 8 + value / 4 * 4; }

// Bit i goes to the lowest bit of value i's nibble.
constexpr uint32_t spread_over_nibbles(uint32_t bits) {
  const auto over_bytes = [](uint32_t four) { return four * 0x00204081 & 0x01010101; };
  return over_bytes(bits & 15) | over_bytes(bits >> 4 & 15) << 4;
}

std::map<TensorType, std::vector<int32_t>> make_nibble_codebooks() {
  std::map<TensorType, std::vector<int32_t>> books;
  for (const TypeInfo& info : tensor_types()) {
    if (!is_lattice(info.type)) continue;
    const lattice::Grid grid = lattice::grid_of(info.type);
    std::vector<int32_t>& book = books[info.type] = std::vector<int32_t>(grid.points);
    grid.for_each_coordinate([&](int point, int value, int level) { book[point] |= level << nibble_shift(value); });
  }
  return books;
}

}  // namespace

const int32_t* nibble_codebook(TensorType type) {
  static const std::map<TensorType, std::vector<int32_t>> kBooks = make_nibble_codebooks();
  return kBooks.at(type).data();
}

void spread_signs(TensorType type, std::byte* words, size_t stride) {
  if (type == TensorType::iq1_s || type == TensorType::iq1_m) return;
  const auto read = [&](int index) {
    uint32_t word = 0;
    std::memcpy(&word, words + index * stride, sizeof word);
    return word;
  };
  const auto write = [&](int index, uint32_t word) { std::memcpy(words + index * stride, &word, sizeof word); };
  const int sign_bits = stores_eighth_sign(type) ? 8 : 7;
  for (int group = 0; group < 8; ++group) {
    const int index = sign_word(type, group);
    uint32_t signs = read(index);
    if (type == TensorType::iq2_xs) {  // from four times a point's nine bits and seven signs
      const uint64_t fields = read(index - 1) | uint64_t{signs} << 32;
      uint32_t bytes = signs = 0;
      for (int run = 0; run < 4; ++run) {
        const auto field = static_cast<uint16_t>(fields >> 16 * run);
        bytes |= (field & 255U) << 8 * run;
        signs |= (field >> 9U) << 7 * run | (field >> 8 & 1U) << (28 + run);
      }
      write(index - 1, bytes);
    }
    uint32_t spread = sign_bits == 7 ? signs & 0xf0000000 : 0;
    for (int run = 0; run < 4; ++run)
      spread |= spread_over_nibbles(signs >> sign_bits * run & ((1 << sign_bits) - 1)) << run;
    write(index, spread);
  }
}

}  // namespace tidepool::cpu

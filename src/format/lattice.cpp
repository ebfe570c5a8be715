#include "format/lattice.h"

#include <algorithm>
#include <cstring>

#include "base/half.h"
#include "format/lattice_grids.h"

namespace tidepool {
namespace {

std::vector<int32_t> grid_points(TensorType type) {
  const lattice::Grid grid = lattice::grid_of(type);
  std::vector<int32_t> words(grid.points * grid.coordinates / 4);
  grid.for_each_coordinate([&](int point, int coordinate, int level) {
    words[(point * grid.coordinates + coordinate) / 4] |= grid.levels[level] << coordinate % 4 * 8;
  });
  return words;
}

struct CodebookWords {
  const int32_t* words;

  int32_t word(ptrdiff_t index) const { return words[index]; }
  std::array<int32_t, 2> pair(ptrdiff_t index) const { return {words[2 * index], words[2 * index + 1]}; }
};

template <TensorType kType, TensorType... kOthers>
void decode_as(TensorType type, const std::byte* data, float* out) {
  if constexpr (sizeof...(kOthers) > 0) {
    if (type != kType) return decode_as<kOthers...>(type, data, out);
  }
  constexpr bool kFactorIsScattered = kType == TensorType::iq1_m;
  const auto word = [data](ptrdiff_t index) {
    int32_t value = 0;
    std::memcpy(&value, data + (kFactorIsScattered ? 0 : 2) + 4 * index, sizeof value);
    return value;
  };
  const auto block = lattice_block<kType>(word, CodebookWords{codebook(kType)});
  uint16_t factor = 0;
  std::memcpy(&factor, data, sizeof factor);
  if (kFactorIsScattered) factor = static_cast<uint16_t>(block.spread_factor());
  for (int i = 0; i < 256; ++i) {
    const int code = (block.codes(i / 8)[i / 4 % 2] >> i % 4 * 8 & 255) - block.kMiddle;
    out[i] = f16_to_float(factor) * block.kUnit * static_cast<float>(block.scale(i / 16) * code);
  }
}

}  // namespace

const int32_t* codebook(TensorType type) {
  using enum TensorType;
  static const std::array kBooks = {grid_points(iq2_xxs), grid_points(iq2_xs), grid_points(iq2_s),
                                    grid_points(iq3_xxs), grid_points(iq3_s),  grid_points(iq1_s)};
  constexpr std::array kOwners = {iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s};  // the IQ1 types share the last
  return kBooks[std::find(kOwners.begin(), kOwners.end(), type) - kOwners.begin()].data();
}

void dequantize_lattice(TensorType type, const std::byte* block, float* out) {
  using enum TensorType;
  decode_as<iq1_s, iq1_m, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s>(type, block, out);
}

}  // namespace tidepool

#include "device/cpu/matmul/panel.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "device/cpu/matmul/lattice_panel.h"

namespace tidepool::cpu {
namespace {

// The first word of a Q5_0 or Q5_1 block has a bit for each column. Moving that of column 4 * i + byte to bit i of
// that byte lets one shift and mask pick four neighbours.
void spread_fifth_bits(std::byte* word) {
  uint32_t bits = 0;
  std::memcpy(&bits, word, sizeof bits);
  uint32_t spread = 0;
  for (int i = 0; i < 8; ++i) spread |= ((bits >> 4 * i & 15) * 0x00204081 & 0x01010101) << i;
  std::memcpy(word, &spread, sizeof spread);
}

// Interleaves `count` fields that start `offset` bytes into each row.
template <size_t kFieldBytes>
void interleave(const std::array<const std::byte*, kStrandRows>& rows, size_t offset, int count, std::byte* to) {
  for (int field = 0; field < count; ++field, offset += kFieldBytes) {
#pragma GCC unroll 16
    for (const std::byte* row : rows) {
      std::memcpy(to, row + offset, kFieldBytes);
      to += kFieldBytes;
    }
  }
}

void pack_strand(const TensorView& tensor, int first_row, std::byte* strand) {
  const BlockLayout layout = block_layout(tensor.type);
  const size_t row_bytes = tensor.row_bytes();
  const size_t halves_start = layout.halves_last ? 4 * layout.words : 0;
  const size_t words_start = layout.halves_last ? 0 : layout.half_bytes * layout.halves;
  std::array<const std::byte*, kStrandRows> rows{};
  for (int row = 0; row < kStrandRows; ++row) rows[row] = tensor.row(std::min(first_row + row, tensor.rows - 1));
  for (size_t block = 0; block < row_bytes; block += layout.row_bytes(), strand += layout.bytes()) {
    (layout.half_bytes == 2 ? interleave<2> : interleave<1>)(rows, block + halves_start, layout.halves, strand);
    interleave<4>(rows, block + words_start, layout.words, strand + layout.word_offset(0, 0));
    for (int row = 0; row < kStrandRows && is_lattice(tensor.type); ++row)
      spread_signs(tensor.type, strand + layout.word_offset(0, row), size_t{4} * kStrandRows);
    if (tensor.type != TensorType::q5_0 && tensor.type != TensorType::q5_1) continue;
    for (int row = 0; row < kStrandRows; ++row) spread_fifth_bits(strand + layout.word_offset(0, row));
  }
}

}  // namespace

void pack_panel(const TensorView& tensor, int first_row, const Panel& panel) {
  for (int row = 0; row < kPanelRows; row += kStrandRows) pack_strand(tensor, first_row + row, panel.strand_of(row));
}

}  // namespace tidepool::cpu

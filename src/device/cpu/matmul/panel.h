#pragma once

#include <cstddef>
#include <cstdint>

#include "format/tensor.h"

// Weights lie in panels of 64 rows, the same for every instruction set. A panel is four strands, far apart in memory,
// since a core reads four streams faster than one. Within a strand the rows are interleaved so that a vector lane
// serves one row, and a product needs no horizontal sum.
namespace tidepool::cpu {

inline constexpr int kStrands = 4;
inline constexpr int kStrandRows = 16;
inline constexpr int kPanelRows = kStrands * kStrandRows;
inline constexpr int kGroupColumns = 32;  // columns whose inputs share a scale

// A strand is a run of blocks. Each holds one of the file's blocks from every row: first the 16-bit fields, as
// [halves][kStrandRows], then the other bytes in their order, as 32-bit [words][kStrandRows]. MXFP4's one "half" is a
// byte. F16 and BF16 become int16 codes, and their strand ends with an f32 scale for each row.
struct BlockLayout {
  int columns;
  int halves;
  int words;
  bool halves_last = false;  // in the file
  size_t half_bytes = 2;

  constexpr size_t row_bytes() const { return half_bytes * halves + size_t{4} * words; }
  constexpr size_t bytes() const { return row_bytes() * kStrandRows; }
  constexpr size_t half_offset(int half, int row) const { return half_bytes * (half * kStrandRows + row); }
  constexpr size_t word_offset(int word, int row) const {
    return half_offset(halves, 0) + size_t{4} * (word * kStrandRows + row);
  }
};

constexpr BlockLayout block_layout(TensorType type) {
  using enum TensorType;
  switch (type) {
    case f32:
      return {32, 0, 32};
    case f16:
    case bf16:
      return {32, 0, 16};
    case q8_0:
      return {32, 1, 8};
    case q6_k:
      return {256, 1, 52, true};
    case q5_k:
      return {256, 2, 43};
    case q4_k:
      return {256, 2, 35};
    case q5_0:
      return {32, 1, 5};
    case q5_1:
      return {32, 2, 5};
    case q4_0:
    case iq4_nl:
      return {32, 1, 4};
    case q4_1:
      return {32, 2, 4};
    case q3_k:
      return {256, 1, 27, true};
    case q2_k:
      return {256, 2, 20, true};
    case iq4_xs:
      return {256, 2, 33};
    case mxfp4:
      return {32, 1, 4, false, 1};
    case iq3_s:
      return {256, 1, 27};
    case iq3_xxs:
      return {256, 1, 24};
    case iq2_s:
      return {256, 1, 20};
    case iq2_xs:
      return {256, 1, 18};
    case iq2_xxs:
      return {256, 1, 16};
    case iq1_m:
      return {256, 0, 14};
    case iq1_s:
      return {256, 1, 12};
  }
  return {};
}

// In which inputs meet weights: f32, int16 or int8.
enum class Form : uint8_t { floats, shorts, quantised };

constexpr Form form_of(TensorType type) {
  if (type == TensorType::f32) return Form::floats;
  return type == TensorType::f16 || type == TensorType::bf16 ? Form::shorts : Form::quantised;
}

constexpr size_t strand_bytes(TensorType type, int columns) {
  const size_t scales = form_of(type) == Form::shorts ? sizeof(float) * kStrandRows : 0;
  return columns / block_layout(type).columns * block_layout(type).bytes() + scales;
}

struct Panel {
  TensorType type;
  std::byte* data;
  size_t strand_stride;

  std::byte* strand_of(int row) const { return data + row / kStrandRows * strand_stride; }
};

// Fills the panel from `first_row` on. Rows beyond the tensor's repeat its last.
void pack_panel(const TensorView& tensor, int first_row, const Panel& panel);

}  // namespace tidepool::cpu

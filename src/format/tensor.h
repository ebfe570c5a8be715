#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace tidepool {

// The values are GGUF's type ids, and blocks are laid out as GGUF has them.
enum class TensorType : uint8_t {
  f32 = 0,
  f16 = 1,
  q4_0 = 2,
  q4_1 = 3,
  q5_0 = 6,
  q5_1 = 7,
  q8_0 = 8,
  q2_k = 10,
  q3_k = 11,
  q4_k = 12,
  q5_k = 13,
  q6_k = 14,
  iq2_xxs = 16,
  iq2_xs = 17,
  iq3_xxs = 18,
  iq1_s = 19,
  iq4_nl = 20,
  iq3_s = 21,
  iq2_s = 22,
  iq4_xs = 23,
  iq1_m = 29,
  bf16 = 30,
  mxfp4 = 39,
};

// What the sixteen codes stand for: in the IQ4 types, and in MXFP4 twice over.
using NibbleLevels = std::array<int8_t, 16>;
inline constexpr NibbleLevels kIq4Levels = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
inline constexpr NibbleLevels kFp4Levels = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

struct TypeInfo {
  TensorType type;
  std::string_view name;
  int block_values;
  int block_bytes;
};

std::span<const TypeInfo> tensor_types();
const TypeInfo& type_info(TensorType type);

struct AwqWeights;

// A row-major tensor in memory that someone else owns. Dimensions of one are dropped, the fastest of the rest makes
// the columns and the others the rows. Blocks run along a row. The data may be unaligned.
struct TensorView {
  TensorType type = TensorType::f32;
  int rows = 0;
  int columns = 0;
  const std::byte* data = nullptr;
  // In place of `data`: the blocks are yet to be made from these weights' rows, by in_blocks().
  const AwqWeights* awq = nullptr;
  int first_awq_row = 0;

  size_t row_bytes() const;
  size_t bytes() const { return row_bytes() * rows; }
  const std::byte* row(int index) const { return data + row_bytes() * index; }
  TensorView slice(int first_row, int count) const {
    return {type, count, columns, awq == nullptr ? row(first_row) : nullptr, awq, first_awq_row + first_row};
  }
};

// The plain definition of each type, against which the kernels are tested. Fills `out` from whole blocks.
void dequantize(TensorType type, const std::byte* blocks, std::span<float> out);
std::vector<float> dequantize(const TensorView& tensor);

}  // namespace tidepool

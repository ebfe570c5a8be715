#pragma once

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "device/cuda/intrinsics.cuh"
#include "format/tensor.h"

// How weights lie on the GPU: at the file's bits per weight, in the order in which a warp uses them.
//
// A tile is 16 rows and a slice is 128 columns. Lane 4g + t holds rows g (side 0) and g + 8 (side 1), and of each
// slice the 32 columns from 32t on: one quantisation group, so that a lane unpacks few scales. It decodes them as four
// runs of 8. Inputs are reordered to match. A step is what a warp loads at once, one or two slices of a tile, and a
// tile's steps are contiguous.
namespace tidepool::cuda {

inline constexpr int kTileRows = 16;
inline constexpr int kSliceColumns = 128;
inline constexpr int kGroupColumns = 32;
inline constexpr int kRunColumns = 8;
inline constexpr int kGroupRuns = kGroupColumns / kRunColumns;
inline constexpr int kQuadLanes = 4;
inline constexpr int kQuads = kWarpSize / kQuadLanes;

__device__ inline int quad_index() { return lane_index() / kQuadLanes; }
__device__ inline int quad_lane() { return lane_index() % kQuadLanes; }

// Every word of scales holds side 0 in its low half and side 1 in its high one.
enum class Scaling : uint8_t {
  none,      // the values are floats
  factor,    // lane: an f16 factor
  affine,    // lane: an f16 factor, then an f16 offset
  k_affine,  // quad: f16 factors of scales and of minima, then a byte per lane and side with the second minimum and
             // the top of the second scale. Lane: the first scale, the first minimum, the rest of the second scale.
  k_signed,  // quad: an f16 factor. Lane: per slice, a byte for each 16 columns with the scale + 128.
};

struct StepShape {
  int lane_words;
  int quad_words;  // shared by the four lanes of a row

  constexpr int bytes() const { return 4 * (kWarpSize * lane_words + kQuads * quad_words); }
};

struct WeightLayout {
  int bits;
  int zero;  // the code that stands for 0
  Scaling scaling;

  constexpr int slices() const { return scaling == Scaling::k_affine || scaling == Scaling::k_signed ? 2 : 1; }
  constexpr int columns() const { return slices() * kSliceColumns; }
  constexpr bool has_offset() const { return scaling == Scaling::affine || scaling == Scaling::k_affine; }

  // A lane's words are `bits` of codes for each slice and side, then its scales.
  constexpr int code_words() const { return 2 * slices() * bits; }
  constexpr int lane_words() const {
    const bool two = scaling == Scaling::affine || scaling == Scaling::k_signed;
    return code_words() + (scaling == Scaling::none ? 0 : two ? 2 : 1);
  }
  constexpr int quad_words() const { return scaling == Scaling::k_affine ? 4 : scaling == Scaling::k_signed ? 1 : 0; }

  constexpr StepShape shape() const { return {lane_words(), quad_words()}; }
  constexpr int step_bytes() const { return shape().bytes(); }
  constexpr int steps(int inputs) const { return ceil_div(inputs, columns()); }
  constexpr size_t tile_bytes(int inputs) const { return static_cast<size_t>(steps(inputs)) * step_bytes(); }

  // At 8 bits, word p % 2 of a run holds its pair p at bits 8 (p / 2) and 16 + 8 (p / 2).
  // Below 8 bits, a group's first four words hold a run each, as nibbles: pair p at bits 4p and 16 + 4p. Fifth and
  // sixth bits follow, rotated so that one rotation back puts those of two pairs just above their nibbles.
  constexpr int high_bits() const { return bits - 4; }
  constexpr int high_word(int run) const { return kGroupRuns + run * high_bits() / 4; }
  constexpr int high_rotation(int run, int pair) const { return run * high_bits() % 4 + pair / 2 * 8; }
};

constexpr WeightLayout layout_of(TensorType type) {
  switch (type) {
    case TensorType::f32:
      return {32, 0, Scaling::none};
    case TensorType::f16:
    case TensorType::bf16:
      return {16, 0, Scaling::none};
    case TensorType::q8_0:
      return {8, 128, Scaling::factor};
    case TensorType::q6_k:
      return {6, 32, Scaling::k_signed};
    case TensorType::q5_k:
      return {5, 0, Scaling::k_affine};
    case TensorType::q4_k:
      return {4, 0, Scaling::k_affine};
    case TensorType::q5_0:
      return {5, 16, Scaling::factor};
    case TensorType::q5_1:
      return {5, 0, Scaling::affine};
    case TensorType::q4_0:
      return {4, 8, Scaling::factor};
    case TensorType::q4_1:
      return {4, 0, Scaling::affine};
    default:
      return {};
  }
}

}  // namespace tidepool::cuda

#pragma once

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "device/cuda/runtime/intrinsics.cuh"
#include "format/tensor.h"

// How weights lie on the GPU: at about the file's bits per weight, in the order in which a warp uses them.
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
  none,       // the values are floats
  factor,     // lane: an f16 factor
  affine,     // lane: an f16 factor, then an f16 offset
  k_affine,   // quad: f16 factors of scales and of minima, then a byte per lane and side with the second minimum and
              // the top of the second scale. Lane: the first scale, the first minimum, the rest of the second scale.
  k_signed,   // quad: an f16 factor. Lane: per slice, a byte for each 16 columns with the scale + 128.
  k_group,    // quad: an f16 factor. Lane: a byte for each slice, with the scale + 128.
  k_nibbles,  // quad: f16 factors of scales and of minima. Lane: per slice, a byte for each 16 columns with both.
  lattice,    // quad: an f16 factor. Lane: see LatticeLayout.
};

// Where a run's column lies among its eight nibbles or bytes.
constexpr int place_in_run(int column) { return column % 4 / 2 * 4 + column % 2 * 2 + column / 4; }

// A group of the IQ1 to IQ3 types. Its words hold the low byte of each point's number, and then the signs: those of
// run r at bit r of each nibble. Its spare bits are the points' high bits, the shifts and the scales. They begin in
// place of the eighth signs, if those follow from parity, and go on in a byte of each of the lane's last words.
struct LatticeLayout {
  int points;
  int high_bits;
  int signs;  // stored for a run
  int shifts;
  int scales;
  int scale_bits;

  constexpr int first_shift() const { return points * high_bits; }
  constexpr int first_scale() const { return first_shift() + shifts; }
  constexpr int bits_among_signs() const { return signs == 7 ? 4 : 0; }
  constexpr int spare_bytes() const { return ceil_div(first_scale() + scales * scale_bits - bits_among_signs(), 8); }
  constexpr int words() const { return points / 4 + (signs > 0 ? 1 : 0); }
};

struct StepShape {
  int lane_words;
  int quad_words;  // shared by the four lanes of a row

  constexpr int bytes() const { return 4 * (kWarpSize * lane_words + kQuads * quad_words); }
};

struct WeightLayout {
  int bits;  // which are also the words of a group
  int zero;  // the code that stands for 0
  Scaling scaling;
  bool levels = false;  // a nibble names one of a few codes
  LatticeLayout lattice{};

  constexpr int slices() const { return scaling >= Scaling::k_affine ? 2 : 1; }
  constexpr int columns() const { return slices() * kSliceColumns; }
  constexpr bool has_offset() const {
    return scaling == Scaling::affine || scaling == Scaling::k_affine || scaling == Scaling::k_nibbles;
  }
  constexpr int runs_per_scale() const {
    return scaling == Scaling::k_signed || scaling == Scaling::k_nibbles || lattice.scales == 2 ? 2 : kGroupRuns;
  }
  // Whether codes are read from their nibbles. All others pass through bytes.
  constexpr bool in_nibbles() const { return !levels && bits >= 4 && bits < 8; }

  // A lane's words are `bits` of codes for each slice and side, then its scales.
  constexpr int code_words() const { return 2 * slices() * bits; }
  constexpr int lane_words() const {
    if (scaling == Scaling::lattice) return code_words() + lattice.spare_bytes();
    const bool two = scaling == Scaling::affine || runs_per_scale() == 2;
    return code_words() + (scaling == Scaling::none ? 0 : two ? 2 : 1);
  }
  constexpr int quad_words() const {
    return scaling == Scaling::k_affine ? 4 : scaling == Scaling::k_nibbles ? 2 : slices() - 1;
  }

  constexpr StepShape shape() const { return {lane_words(), quad_words()}; }
  constexpr int step_bytes() const { return shape().bytes(); }
  constexpr int steps(int inputs) const { return ceil_div(inputs, columns()); }
  constexpr size_t tile_bytes(int inputs) const { return static_cast<size_t>(steps(inputs)) * step_bytes(); }

  // At 8 bits, and as the numbers of levels, a run lies in the order of place_in_run(). At 2 and 3 bits, the group's
  // eight words of such bytes are folded: four to a word by their low two bits, and all into one by the third.
  // From 4 bits, a group's first four words hold a run each, as nibbles: pair p at bits 4p and 16 + 4p. Fifth and
  // sixth bits follow, rotated so that one rotation back puts those of two pairs just above their nibbles.
  constexpr int high_bits() const { return bits - 4; }
  constexpr int high_word(int run) const { return kGroupRuns + run * high_bits() / 4; }
  constexpr int high_rotation(int run, int pair) const { return run * high_bits() % 4 + pair / 2 * 8; }
};

constexpr WeightLayout layout_of(TensorType type) {
  constexpr auto lattice = [](LatticeLayout group) {
    return WeightLayout{group.words(), 64, Scaling::lattice, true, group};
  };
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
    case TensorType::q3_k:
      return {3, 4, Scaling::k_signed};
    case TensorType::q2_k:
      return {2, 0, Scaling::k_nibbles};
    case TensorType::iq4_nl:
      return {4, 128, Scaling::factor, true};
    case TensorType::mxfp4:
      return {4, 64, Scaling::factor, true};
    case TensorType::iq4_xs:
      return {4, 128, Scaling::k_group, true};
    case TensorType::iq3_s:
      return lattice({8, 1, 8, 0, 1, 4});
    case TensorType::iq3_xxs:
      return lattice({8, 0, 7, 0, 1, 4});
    case TensorType::iq2_s:
      return lattice({4, 2, 8, 0, 2, 4});
    case TensorType::iq2_xs:
      return lattice({4, 1, 7, 0, 2, 4});
    case TensorType::iq2_xxs:
      return lattice({4, 0, 7, 0, 1, 4});
    case TensorType::iq1_m:
      return lattice({4, 3, 0, 4, 2, 3});
    case TensorType::iq1_s:
      return lattice({4, 3, 0, 1, 1, 3});
  }
  return {};
}

}  // namespace tidepool::cuda

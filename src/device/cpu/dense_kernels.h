#pragma once

#include <cstddef>
#include <cstdint>

#include "device/cpu/matmul/panel.h"
#include "device/cpu/runtime/dispatch.h"

// The inner loops of the dense ops. Their callers share the work out among threads.
namespace tidepool::cpu {

// Input rows that meet a panel together.
inline constexpr int kTileRows = 64;

// kGroupColumns inputs, in each Form.
struct FloatGroup {
  float values[kGroupColumns];
};

struct ShortGroup {
  int16_t codes[kGroupColumns];
  float scale;
};

// Of a group's codes before rounding, which adds under 3. Their product then fits 31 bits.
inline constexpr float kMostInputNorm = 32764;
inline constexpr float kMostWeightNorm = 65532;

struct QuantisedGroup {
  int8_t codes[kGroupColumns];
  float scale;
  int32_t sum;  // of the codes
  int32_t half_sums[2];
};

// Rows of normed inputs, in an order that is the kernels' own. A form that no part of the matrix needs is null.
struct Tile {
  int rows;
  int groups;  // in a row
  FloatGroup* floats;
  ShortGroup* shorts;
  QuantisedGroup* quantised;
  bool amx;  // may be used
};

// A tile's products with a panel.
struct alignas(64) PanelSums {
  float rows[kTileRows][kPanelRows];
};

// Where those go: `columns` outputs in each of `rows` rows.
struct PanelOutput {
  float* out;
  size_t stride;
  int rows;
  int columns;
  bool accumulate;
  Activation activation;

  // The rows lie too far apart for the processor to foresee them.
  void prefetch() const {
    constexpr int kLineFloats = 16;
    for (int row = 0; row < rows; ++row) {
      for (int i = 0; i < columns; i += kLineFloats) __builtin_prefetch(out + row * stride + i, 1, 2);
    }
    asm volatile("");  // or GCC drops the call
  }
};

// Turns a packed panel of F16 or BF16 into int16 codes and their scales.
TIDEPOOL_DECLARE_KERNEL(void fix_points(const Panel& panel, int groups))
TIDEPOOL_DECLARE_KERNEL(void prepare_row(const float* in, const float* norm, float epsilon, const Tile& tile, int row))
TIDEPOOL_DECLARE_KERNEL(void multiply_floats(const Panel& panel, const Tile& tile, PanelSums& sums))
TIDEPOOL_DECLARE_KERNEL(void multiply_shorts(const Panel& panel, const Tile& tile, PanelSums& sums))
TIDEPOOL_DECLARE_KERNEL(void multiply_quantised(const Panel& panel, const Tile& tile, PanelSums& sums))
// Stores `sums`, or activation(gate) * sums if there is a gate.
TIDEPOOL_DECLARE_KERNEL(void store_sums(const PanelSums& sums, const PanelSums* gate, const PanelOutput& output))
// sums += weight * values. `count` is a multiple of kGroupColumns.
TIDEPOOL_DECLARE_KERNEL(void add_scaled(const float* values, float weight, size_t count, float* sums))

// A sequence's DeltaNet state is [value head][strip][key][kStripValues], then the latest inputs as [age][channel].
inline constexpr int kStripValues = 32;
inline constexpr size_t kStripFloats = size_t{DeltaShape::kHeadSize} * kStripValues;

// `mixed` is q, k and v after the convolution: [head of channels][row_count][kHeadSize].
TIDEPOOL_DECLARE_KERNEL(void convolve_head(const DeltaArgs& args, int head, float* mixed))
// `branches` has room for a strip for each row of a draft.
TIDEPOOL_DECLARE_KERNEL(void advance_head(const DeltaArgs& args, const Span& span, int head, const float* mixed,
                                          float* branches))
TIDEPOOL_DECLARE_KERNEL(void accept_head(const AcceptDeltaArgs& args, const AcceptDeltaArgs::Layer& layer, int head))

// Both pass over NaNs. The weight of a logit is exp((logit - largest) / temperature).
TIDEPOOL_DECLARE_KERNEL(float largest_value(const float* values, size_t count))
TIDEPOOL_DECLARE_KERNEL(float total_weight(const float* logits, size_t count, float largest, float temperature))

}  // namespace tidepool::cpu

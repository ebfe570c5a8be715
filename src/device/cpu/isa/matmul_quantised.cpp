// Panels of quantised weights times int8 inputs. A group of weights is unpacked into registers once and meets every
// row of the tile there, so one row and many take the same steps in the same order.
#include "device/cpu/isa/amx.h"
#include "device/cpu/isa/quantised_block.h"
#include "device/cpu/isa/tile.h"

namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

using enum TensorType;

// Of outputs, whose weights are in registers together and share each load of the inputs.
constexpr int kVectors = kLanes == 16 ? 2 : 1;

void add_product(const auto& weights, const auto& dots, const QuantisedGroup& inputs, float* sums) {
  store(sums, fma(weights.product(dots, inputs), broadcast(inputs.scale), load(sums)));
}

// One group of some vectors of outputs against that group of every row.
template <typename Weights, size_t kCount>
void add_products(const Weights (&weights)[kCount], const QuantisedGroup* inputs, size_t rows, float* sums) {
  for (const QuantisedGroup* end = inputs + rows; inputs != end; ++inputs, sums += kPanelRows) {
    typename Weights::Dots dots[kCount];
    for (size_t v = 0; v < kCount; ++v) dots[v] = weights[v].dots(*inputs);
    const QuantisedGroup own = *inputs;  // or each store would make it be read again
    for (size_t v = 0; v < kCount; ++v) add_product(weights[v], dots[v], own, sums + v * kLanes);
  }
}

template <TensorType kType, bool kOneRow>
[[gnu::flatten]] void multiply_rows(const Panel& panel, const Tile& tile, PanelSums& sums) {
  constexpr BlockLayout kLayout = block_layout(kType);
  constexpr int kGroups = kLayout.columns / kGroupColumns;
  const size_t rows = kOneRow ? 1 : tile.rows;
  const size_t stride = panel.strand_stride;
  std::memset(sums.rows, 0, rows * sizeof sums.rows[0]);
  const QuantisedGroup* inputs = tile.quantised;
  const QuantisedGroup* end = inputs + rows * tile.groups;
  const int32_t* points = is_lattice(kType) ? nibble_codebook(kType) : nullptr;
  const auto add_group = [&](const std::byte* first_block, size_t group) {
    Ints listed[kPanelRows / kLanes][kGroupWords];
#pragma GCC unroll 1
    for (int row = 0; row < kPanelRows; row += kLanes) {
      Block<kType>{first_block + row / kStrandRows * stride, row % kStrandRows}.list_points(static_cast<int>(group),
                                                                                            listed[row / kLanes]);
    }
#pragma GCC unroll 1
    for (int first = 0; first < kPanelRows; first += kVectors * kLanes) {
      decltype(Block<kType>{}.unpack(0)) weights[kVectors];
#pragma GCC unroll 4
      for (int v = 0, row = first; v < kVectors; ++v, row += kLanes) {
        const std::byte* block = first_block + row / kStrandRows * stride;
        if (row % kStrandRows == 0)
          prefetch_ahead(block + group * kLayout.bytes() / kGroups, kLayout.bytes() / kGroups);
        weights[v] = Block<kType>{block, row % kStrandRows, points, listed[row / kLanes]}.unpack(
            static_cast<int>(group % kGroups));
      }
      add_products(weights, inputs, rows, &sums.rows[0][first]);
    }
    inputs += rows;
  };
  for (const std::byte* first_block = panel.data; inputs < end; first_block += kLayout.bytes()) {
#pragma GCC unroll 8
    for (int group = 0; group < kGroups; ++group) add_group(first_block, group);
  }
}

#if defined(__AVX512F__)
// The same sums, bit for bit. Scaling the dots is then most of the work, so types with two scales to a group gain
// nothing.
template <TensorType kType>
[[gnu::flatten]] void multiply_with_amx(const Panel& panel, const Tile& tile, PanelSums& sums) {
  constexpr BlockLayout kLayout = block_layout(kType);
  constexpr int kGroups = kLayout.columns / kGroupColumns;
  const int32_t* points = is_lattice(kType) ? nibble_codebook(kType) : nullptr;
  const int whole_rows = tile.rows / MatrixUnit::kRows * MatrixUnit::kRows;
  std::memset(sums.rows, 0, tile.rows * sizeof sums.rows[0]);
  MatrixUnit unit;
  for (int group = 0; group < tile.groups; ++group) {
    const QuantisedGroup* inputs = &quantised_group(tile, group, 0);
    using Weights = decltype(Block<kType>{}.unpack(0));
    Weights weights[kStrands];
    MatrixUnit::Codes codes;
    for (int strand = 0; strand < kStrands; ++strand) {
      const std::byte* block = panel.data + strand * panel.strand_stride + group / kGroups * kLayout.bytes();
      prefetch_ahead(block + group % kGroups * kLayout.bytes() / kGroups, kLayout.bytes() / kGroups);
      Ints listed[kGroupWords];
      const Block<kType> own{block, 0, points, listed};
      own.list_points(group % kGroups, listed);
      weights[strand] = own.unpack(group % kGroups);
      std::memcpy(codes[strand], weights[strand].codes, sizeof codes[strand]);
      if (whole_rows < tile.rows) {
        add_products({weights[strand]}, inputs + whole_rows, tile.rows - whole_rows,
                     &sums.rows[whole_rows][strand * kStrandRows]);
      }
    }
    unit.take(codes);
    for (int first = 0; first < whole_rows; first += MatrixUnit::kRows) {
      MatrixUnit::Dots dots;
      unit.multiply(inputs + first, dots);
      for (int row = 0; row < MatrixUnit::kRows; ++row) {
        const QuantisedGroup own = inputs[first + row];
        for (int strand = 0; strand < kStrands; ++strand) {
          const typename Weights::Dots centred{dots[strand][row] + Weights::first_dot(own, 0)};
          add_product(weights[strand], centred, own, &sums.rows[first + row][strand * kStrandRows]);
        }
      }
    }
  }
}
#endif

template <TensorType kType, TensorType... kOthers>
void multiply(const Panel& panel, const Tile& tile, PanelSums& sums) {
  if (panel.type == kType) {
#if defined(__AVX512F__)
    if constexpr (sizeof Block<kType>{}.unpack(0).scales == sizeof(Floats)) {
      if (tile.amx && tile.rows >= MatrixUnit::kRows) return multiply_with_amx<kType>(panel, tile, sums);
    }
#endif
    (tile.rows == 1 ? multiply_rows<kType, true> : multiply_rows<kType, false>)(panel, tile, sums);
  } else if constexpr (sizeof...(kOthers) > 0) {
    multiply<kOthers...>(panel, tile, sums);
  }
}

}  // namespace

void multiply_quantised(const Panel& panel, const Tile& tile, PanelSums& sums) {
  multiply<q8_0, q6_k, q5_k, q4_k, q5_0, q5_1, q4_0, q4_1, q3_k, q2_k, iq4_nl, iq4_xs, mxfp4, iq3_s, iq3_xxs, iq2_s,
           iq2_xs, iq2_xxs, iq1_m, iq1_s>(panel, tile, sums);
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA

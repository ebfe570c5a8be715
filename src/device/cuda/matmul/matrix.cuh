#pragma once

#include <cstddef>

#include "device/cuda/matmul/weight_layout.cuh"
#include "device/cuda/runtime/context.cuh"
#include "device/dense_ops.h"

namespace tidepool::cuda {

// Rows and columns beyond the part's own, up to whole tiles and steps, are zero.
struct PackedPart {
  const std::byte* data;
  TensorType type;
  int rows;
  int first_row;  // among those of all parts

  constexpr int tiles() const { return ceil_div(rows, kTileRows); }
};

// What kernels see of a matrix.
struct PackedParts {
  PackedPart parts[kMaxMatrixParts];
  int count;
  int inputs;
  int outputs;
  bool gated;
  Activation activation;
  float largest_factor;  // of any group
  // For rotation.cuh. Null if products with many rows are in f16.
  float* column_factors;  // [padded inputs]
  float* row_magnitudes;  // [rows], once rotated

  constexpr int rows() const { return outputs * (gated ? 2 : 1); }
  constexpr Precision precision() const { return column_factors == nullptr ? Precision::f16 : Precision::int8; }
  constexpr int tiles() const {
    int total = 0;
    for (int i = 0; i < count; ++i) total += parts[i].tiles();
    return total;
  }
};

class PackedMatrix final : public Matrix {
 public:
  PackedMatrix(const Context& context, const MatrixSource& source, std::byte* place);

  const PackedParts& parts() const { return parts_; }

 private:
  Buffer storage_;
  PackedParts parts_;
};

size_t matrix_bytes(const MatrixSource& source);
// Of its products with many rows, on a device with this setting.
Precision matrix_precision(const MatrixSource& source, Precision setting);

inline const PackedParts& parts_of(const Matrix* matrix) { return static_cast<const PackedMatrix*>(matrix)->parts(); }

constexpr int padded_inputs(int inputs) { return round_up(inputs, kSliceColumns); }

}  // namespace tidepool::cuda

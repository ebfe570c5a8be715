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

inline const PackedParts& parts_of(const Matrix* matrix) { return static_cast<const PackedMatrix*>(matrix)->parts(); }

constexpr int padded_inputs(int inputs) { return round_up(inputs, kSliceColumns); }

// Writes `rows` rows of a part, from `first_row` on, as out[rows][padded inputs] with the columns in a warp's order.
void expand_rows(const Context& context, const PackedPart& part, int inputs, int first_row, int rows, half* out);

}  // namespace tidepool::cuda

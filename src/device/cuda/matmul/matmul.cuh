#pragma once

#include <memory>

#include "device/cuda/runtime/context.cuh"
#include "device/device.h"

struct cublasContext;

namespace tidepool::cuda {

size_t matmul_workspace_bytes(const OpLimits& limits);

// Picks one of three ways by the number of rows. One row and a few hundred meet the packed weights directly. For more,
// the weights are expanded to f16 a slab at a time and cuBLAS multiplies.
class Matmul {
 public:
  void reserve(const OpLimits& limits);
  void run(const Context& context, const MatmulArgs& args) const;
  void feed_forward(const Context& context, const MatmulArgs& gated, const MatmulArgs& down) const;

 private:
  void run_many_rows(const Context& context, const MatmulArgs& args) const;

  std::shared_ptr<cublasContext> blas_;  // null if no step has many rows
};

}  // namespace tidepool::cuda

#pragma once

#include <vector>

#include "device/cuda/matmul/row_product.cuh"

namespace tidepool::cuda {

// One op of a persistent kernel. Each of its tasks is the work of one block.
struct PersistentOp {
  constexpr PersistentOp() : tasks(0), is_product(false), delta() {}
  explicit PersistentOp(const RowProduct& op) : tasks(op.blocks()), is_product(true), product(op) {}
  explicit PersistentOp(const DeltaArgs& op) : tasks(op.shape.value_heads), is_product(false), delta(op) {}

  int tasks;
  bool is_product;
  union {
    RowProduct product;
    DeltaArgs delta;
  };
};

// Gathers a run of ops on one row, and launches them as one persistent kernel. They compute just what they do alone.
class PersistentKernel {
 public:
  // All of a stream's graphs may share the counters.
  static Buffer make_counters(const Context& context);
  PersistentKernel(const Context& context, const Buffer& counters) : context_(context), counters_(counters) {}

  // Each takes the op if it can. Otherwise call flush(), and then run it.
  bool add(const MatmulArgs& args);
  bool add(const DeltaArgs& args);
  void flush();

 private:
  bool add(const PersistentOp& op);

  const Context& context_;
  const Buffer& counters_;
  std::vector<PersistentOp> ops_;
};

}  // namespace tidepool::cuda

#pragma once

#include <vector>

#include "device/transfer.h"
#include "model/block_ops.h"
#include "model/step.h"

namespace tidepool {

// The logits of a step's output rows, on the device.
class Logits {
 public:
  Logits(Device& device, const Model& model, const StepLimits& limits)
      : device_(device), vocabulary_(model.vocabulary), values_(device.allocate(bytes(model, limits))) {}

  static size_t bytes(const Model& model, const StepLimits& limits) {
    return sizeof(float) * limits.output_rows * model.vocabulary;
  }

  // From the residual stream as it leaves the last layer, [rows][hidden].
  void compute(const BlockOps& ops, const Linear& head, const float* residual, int rows) {
    const Model& model = ops.model;
    device_.matmul(ops.block_input(head, residual, rows, model.output_norm, model.output_norm_bias, row(0)));
    if (model.logit_cap > 0)
      device_.cap({.values = row(0), .rows = rows, .width = vocabulary_, .cap = model.logit_cap});
  }

  int vocabulary() const { return vocabulary_; }
  float* row(size_t index) const { return values_.data<float>() + index * vocabulary_; }
  // Waits for the device.
  std::vector<float> read(int first_row, size_t rows) const {
    return download(device_, row(first_row), rows * vocabulary_);
  }

 private:
  Device& device_;
  int vocabulary_;
  Buffer values_;
};

}  // namespace tidepool

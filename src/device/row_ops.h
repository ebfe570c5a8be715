#pragma once

#include "device/dense_ops.h"

// Arguments of the ops for what some families do between products, and no product does for them. Pointers are to
// device memory, and an output may be one of the inputs unless their shapes differ.
namespace tidepool {

// out = (norm(in) + out if `accumulate`) * scale. That is an RMS norm, or with a bias a LayerNorm.
struct NormArgs {
  const float* in = nullptr;  // [rows][width], like `out`
  int rows = 0;
  int width = 0;
  const float* weights = nullptr;  // [width], like `bias`
  const float* bias = nullptr;
  float epsilon = 0;
  bool accumulate = false;
  float scale = 1;
  float* out = nullptr;
};

// out[r][i] = activation(gates[r][i / repeat]) * values[r * value_stride + i]
struct GateArgs {
  Activation activation = Activation::silu;
  const float* gates = nullptr;  // [rows][width / repeat]
  int rows = 0;
  int width = 0;
  int repeat = 1;
  const float* values = nullptr;  // null stands for ones
  int value_stride = 0;
  float* out = nullptr;  // [rows][width]
};

// value = cap * tanh(value / cap)
struct CapArgs {
  float* values = nullptr;  // [rows][width]
  int rows = 0;
  int width = 0;
  float cap = 0;
};

// value *= factor
struct ScaleArgs {
  float* values = nullptr;  // `width` of them every `stride`
  int rows = 0;
  int width = 0;
  int stride = 0;
  float factor = 1;
};

// Cuts each row short, or fills it up with zeros.
struct ResizeArgs {
  const float* in = nullptr;  // [rows][in_width]
  int rows = 0;
  int in_width = 0;
  int out_width = 0;
  float* out = nullptr;
};

}  // namespace tidepool

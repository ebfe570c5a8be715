#include <algorithm>
#include <cmath>
#include <numeric>

#include "device/cpu/ops.h"

namespace tidepool::cpu {
namespace {

float activate(Activation activation, float x) {
  if (activation == Activation::softplus) return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x)));
  return x / (1 + std::exp(-sigmoid_argument(activation, x)));
}

}  // namespace

void normalize(Context& context, const NormArgs& args) {
  const size_t width = args.width;
  context.threads.for_each(args.rows, [&](int row, int /*thread*/) {
    const float* in = args.in + row * width;
    float* out = args.out + row * width;
    const float mean = args.bias != nullptr ? std::reduce(in, in + width) / static_cast<float>(width) : 0;
    const float squares =
        std::transform_reduce(in, in + width, 0.0F, std::plus(), [mean](float x) { return (x - mean) * (x - mean); });
    const float inverse = 1 / std::sqrt(squares / static_cast<float>(width) + args.epsilon);
    for (size_t i = 0; i < width; ++i) {
      const float normed = (in[i] - mean) * inverse * args.weights[i] + (args.bias != nullptr ? args.bias[i] : 0);
      out[i] = (normed + (args.accumulate ? out[i] : 0)) * args.scale;
    }
  });
}

void gate(Context& context, const GateArgs& args) {
  context.threads.for_each(args.rows, [&](size_t row, int /*thread*/) {
    const float* gates = args.gates + row * (args.width / args.repeat);
    for (int first = 0; first < args.width; first += args.repeat) {
      const float factor = activate(args.activation, *gates++);
      for (int i = first; i < first + args.repeat; ++i)
        args.out[row * args.width + i] =
            factor * (args.values != nullptr ? args.values[row * args.value_stride + i] : 1);
    }
  });
}

void cap(Context& context, const CapArgs& args) {
  constexpr size_t kTaskValues = 4096;
  const size_t count = static_cast<size_t>(args.rows) * args.width;
  context.threads.for_each(static_cast<int>(ceil_div(count, kTaskValues)), [&](size_t task, int /*thread*/) {
    for (size_t i = task * kTaskValues; i < std::min(count, (task + 1) * kTaskValues); ++i)
      args.values[i] = args.cap * (1 - 2 / (1 + std::exp(2 * args.values[i] / args.cap)));
  });
}

void scale(const ScaleArgs& args) {
  for (size_t row = 0; row < static_cast<size_t>(args.rows); ++row) {
    for (int i = 0; i < args.width; ++i) args.values[row * args.stride + i] *= args.factor;
  }
}

void resize_rows(const ResizeArgs& args) {
  const int kept = std::min(args.in_width, args.out_width);
  for (size_t row = 0; row < static_cast<size_t>(args.rows); ++row) {
    float* rest = std::copy_n(args.in + row * args.in_width, kept, args.out + row * args.out_width);
    std::fill_n(rest, args.out_width - kept, 0.0F);
  }
}

}  // namespace tidepool::cpu

#include <cmath>
#include <numbers>
#include <numeric>
#include <vector>

#include "device/testing/random_tensor.h"
#include "device/transfer.h"
#include "support/devices.h"

namespace tidepool::testing {
namespace {

class RowOps : public DeviceTest {
 protected:
  static constexpr int kHeight = 5;
  static constexpr int kLength = 600;
  static constexpr int kValues = kHeight * kLength;

  float* on_device(const std::vector<float>& values) {
    return buffers_.emplace_back(upload(device(), values)).data<float>();
  }

  template <typename Expected>
  void expect(const float* out, const Expected& expected, int count = kValues) {
    const std::vector<float> actual = download(device(), out, count);
    for (int i = 0; i < count; ++i) ASSERT_NEAR(actual[i], expected(i), 1e-5 * (1 + std::abs(expected(i)))) << i;
  }

  Noise noise{3};
  const std::vector<float> in = noise.bells(kValues, 4, 1);

 private:
  std::vector<Buffer> buffers_;
};

TEST_P(RowOps, Norms) {
  const std::vector<float> weights = noise.bells(kLength, 0.3F, 1);
  const std::vector<float> bias = noise.bells(kLength);
  const auto normed = [&](int i, bool centred) {
    const auto row = in.begin() + (i - i % kLength);
    const double mean = centred ? std::accumulate(row, row + kLength, 0.0) / kLength : 0;
    const double variance = std::inner_product(row, row + kLength, row, 0.0) / kLength - mean * mean;
    return (in[i] - mean) / std::sqrt(variance + 0.5) * weights[i % kLength];
  };
  float* both = on_device(in);
  device().normalize({both, kHeight, kLength, on_device(weights), nullptr, 0.5F, true, 0.7F, both});
  expect(both, [&](int i) { return (in[i] + normed(i, false)) * 0.7; });
  device().normalize({on_device(in), kHeight, kLength, on_device(weights), on_device(bias), 0.5F, false, 1, both});
  expect(both, [&](int i) { return normed(i, true) + bias[i % kLength]; });
}

TEST_P(RowOps, Gates) {
  constexpr int kStride = kLength + 7;
  const std::vector<float> values = noise.bells(size_t{kHeight} * kStride);
  float* out = on_device(in);
  device().gate({.activation = Activation::gelu, .gates = out, .rows = kHeight, .width = kLength, .out = out});
  expect(out, [&](int i) {
    const double x = in[i];
    return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
  });
  device().gate({Activation::softplus, on_device(in), kHeight, kLength, 20, on_device(values), kStride, out});
  expect(out, [&](int i) { return std::log1p(std::exp(in[i / 20])) * values[i / kLength * kStride + i % kLength]; });
}

TEST_P(RowOps, Caps) {
  for (const float cap : {0.05F, 3.0F}) {
    float* values = on_device(in);
    device().cap({values, kHeight, kLength, cap});
    expect(values, [&](int i) { return cap * std::tanh(double{in[i]} / cap); });
  }
}

TEST_P(RowOps, ScalesSomeColumns) {
  float* values = on_device(in);
  device().scale({.values = values + 5, .rows = kHeight, .width = 70, .stride = kLength, .factor = 0.25F});
  expect(values, [&](int i) { return i % kLength >= 5 && i % kLength < 75 ? in[i] / 4 : in[i]; });
}

TEST_P(RowOps, Resizes) {
  float* out = on_device(in);
  device().resize_rows({on_device(in), kHeight, 80, kLength, out});
  expect(out, [&](int i) { return i % kLength < 80 ? in[i / kLength * 80 + i % kLength] : 0; });
  device().resize_rows({on_device(in), kHeight, kLength, 80, out});
  expect(
      out, [&](int i) { return in[i / 80 * kLength + i % 80]; }, kHeight * 80);
}

TIDEPOOL_ON_ALL_DEVICES(RowOps);

}  // namespace
}  // namespace tidepool::testing

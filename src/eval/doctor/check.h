#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "device/testing/random_tensor.h"
#include "device/transfer.h"

namespace tidepool::doctor {

using Values = std::vector<float>;

// A few ops on fixed inputs, whose results two devices should agree on.
struct Check {
  std::string op;
  std::string variant;
  std::function<Values(Device&)> run;
  // On the root mean square of the differences, against that of the results. Either side may round to 8 bits.
  double limit = 0.05;
};

void add_dense_checks(std::vector<Check>& checks);
void add_attention_checks(std::vector<Check>& checks);

// Owns a check's arrays on a device.
class Arrays {
 public:
  explicit Arrays(Device& device) : device_(device) {}

  template <typename T>
  T* put(const std::vector<T>& values) {
    return buffers_.emplace_back(upload(device_, values)).template data<T>();
  }
  template <typename T = float>
  T* zeros(size_t count) {
    return put(std::vector<T>(count));
  }
  float* random(size_t count, float deviation = 1, float mean = 0) { return put(noise_.bells(count, deviation, mean)); }

 private:
  Device& device_;
  testing::Noise noise_{1};
  std::deque<Buffer> buffers_;
};

}  // namespace tidepool::doctor

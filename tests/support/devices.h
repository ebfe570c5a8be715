#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <ostream>
#include <string>

#include "support/cuda.h"

namespace tidepool::testing {

struct TestDevice {
  std::string name;
  DeviceOptions options;
};

inline std::ostream& operator<<(std::ostream& out, const TestDevice& device) { return out << device.name; }

inline auto all_devices() {
  return ::testing::Values(TestDevice{"portable", {.threads = 2, .max_isa = CpuIsa::portable}},
#if defined(__aarch64__)
                           TestDevice{"neon", {.threads = 2, .max_isa = CpuIsa::neon}},
#else
                           TestDevice{"avx2", {.threads = 2, .max_isa = CpuIsa::avx2}},
                           TestDevice{"avx_vnni", {.threads = 2, .max_isa = CpuIsa::avx_vnni}},
                           TestDevice{"avx512", {.threads = 2, .max_isa = CpuIsa::avx512}},
#endif
                           TestDevice{"cuda", {.name = cuda_device()}});
}

// A suite that runs on every device, and is skipped on those that this machine lacks.
class DeviceTest : public ::testing::TestWithParam<TestDevice> {
 protected:
  void SetUp() override {
    if (on_gpu() && cuda_device_count() == 0) GTEST_SKIP() << "no CUDA device";
    if (!on_gpu() && !cpu_has(GetParam().options.max_isa)) GTEST_SKIP() << "no " << GetParam().name;
    device_ = open_device(GetParam().options);
  }

  static bool on_gpu() { return GetParam().options.name == cuda_device(); }
  // The emulator is a GPU too, but one on which a test must keep to small sizes.
  bool emulated() const { return device_->name().starts_with("emulated"); }
  Device& device() { return *device_; }

 private:
  std::unique_ptr<Device> device_;
};

}  // namespace tidepool::testing

#define TIDEPOOL_ON_ALL_DEVICES(Suite) \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::tidepool::testing::all_devices(), ::testing::PrintToStringParamName())

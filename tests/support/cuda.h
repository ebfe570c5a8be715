#pragma once

#include <algorithm>

#include "device/backend.h"

namespace tidepool::testing {

inline DeviceName cuda_device(int ordinal = 0) { return {.backend = "cuda", .ordinal = ordinal}; }

inline bool built_with_cuda() {
  return std::ranges::any_of(Backend::all(),
                             [](const Backend* each) { return each->traits().name == cuda_device().backend; });
}

inline int cuda_device_count() { return built_with_cuda() ? Backend::named(cuda_device().backend).device_count() : 0; }

}  // namespace tidepool::testing

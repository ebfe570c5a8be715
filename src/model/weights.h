#pragma once

#include <memory>
#include <vector>

#include "device/device.h"

// Each weight knows its source from the start, which is enough to plan memory, and gains a copy on a device when it is
// loaded.
namespace tidepool {

// A small tensor, converted on the host.
template <typename T>
struct Constants {
  std::vector<T> values;
  Buffer loaded;

  bool present() const { return !values.empty(); }
  size_t bytes() const { return values.size() * sizeof(T); }
  const T* data() const { return loaded.data<T>(); }
};

struct Linear {
  MatrixSource source;
  Constants<float> bias;
  std::shared_ptr<const Matrix> loaded;

  bool present() const { return !source.parts.empty(); }
  int outputs() const { return present() ? source.outputs() : 0; }
};

struct ExpertWeights {
  ExpertsSource source;
  std::vector<float> heat;  // how often each was chosen in earlier runs, or empty: the hottest start on the device
  std::unique_ptr<const Experts> loaded;
};

}  // namespace tidepool

#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/progress.h"
#include "device/backend.h"
#include "eval/doctor/check.h"
#include "plan/rates.h"

// Finds out whether a device's kernels are right, and how quick it is. It needs no model.
namespace tidepool::doctor {

struct Verdict {
  std::string op;
  int checks = 0;
  double worst_difference = 0;        // of those that passed
  std::vector<std::string> failures;  // each names its variant
};

// Of a feed-forward block's first product, in Q4_K.
struct ProductSpeed {
  int rows = 0;
  std::optional<Precision> precision;  // where the device has a choice
  double weight_bytes_per_second = 0;
  double operations_per_second = 0;
};

struct Report {
  std::string device;
  std::optional<DeviceMemory> memory;  // of a GPU
  std::vector<Verdict> verdicts;
  // A device whose kernels fail is not measured.
  std::optional<Rates> rates;
  std::vector<ProductSpeed> products;

  bool passed() const;
};

std::vector<Verdict> compare(std::span<const Check> checks, Device& tested, Device& reference,
                             const Progress& progress = {});

// A GPU is compared with the CPU, and the CPU's vector kernels with its portable ones.
Report examine(DeviceOptions options, const Progress& progress = {});

}  // namespace tidepool::doctor

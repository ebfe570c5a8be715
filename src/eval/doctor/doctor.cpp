#include "eval/doctor/doctor.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/stopwatch.h"

namespace tidepool::doctor {
namespace {

double relative_difference(const Values& got, const Values& wanted) {
  double differences = 0;
  double squares = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    differences += std::pow(got.at(i) - wanted[i], 2);
    squares += std::pow(wanted[i], 2);
  }
  return std::sqrt(differences / squares);
}

// The calls take turns on copies of the weights that no cache can hold together.
ProductSpeed time_product(Device& device, int rows) {
  constexpr int kInputs = 4096, kOutputs = 14336, kCopies = 4, kTrials = 3;
  const testing::RandomTensor tensor(TensorType::q4_k, kOutputs, kInputs, 1);
  const MatrixSource source{.parts = {tensor.view(), tensor.view()}, .gated = true};
  std::vector<std::unique_ptr<Matrix>> copies(kCopies);
  for (auto& copy : copies) copy = device.load_matrix(source);
  device.reserve({.rows = rows, .generated_rows = 1, .matrices = {source}});
  Arrays arrays(device);
  const float* in = arrays.random(size_t{kInputs} * rows);
  float* out = arrays.zeros(size_t{kOutputs} * rows);
  double best = INFINITY;
  for (int trial = 0; trial < kTrials; ++trial) {
    const Stopwatch watch;
    for (const auto& copy : copies) device.matmul({.matrix = copy.get(), .in = in, .rows = rows, .out = out});
    device.synchronize();
    best = std::min(best, watch.seconds() / kCopies);
  }
  return {.rows = rows,
          .weight_bytes_per_second = static_cast<double>(source.bytes()) / best,
          .operations_per_second = 2.0 * rows * kInputs * source.rows() / best};
}

}  // namespace

bool Report::passed() const {
  return std::ranges::all_of(verdicts, [](const Verdict& verdict) { return verdict.failures.empty(); });
}

std::vector<Verdict> compare(std::span<const Check> checks, Device& tested, Device& reference,
                             const Progress& progress) {
  std::vector<Verdict> verdicts;
  for (size_t done = 0; const Check& check : checks) {
    auto verdict = std::ranges::find(verdicts, check.op, &Verdict::op);
    if (verdict == verdicts.end()) verdict = verdicts.insert(verdict, {.op = check.op});
    ++verdict->checks;
    const Values wanted = check.run(reference);
    try {
      const double difference = relative_difference(check.run(tested), wanted);
      if (difference <= check.limit) {
        verdict->worst_difference = std::max(verdict->worst_difference, difference);
      } else {
        verdict->failures.push_back(fmt::format("{}: differs by {:.3g} %", check.variant, 100 * difference));
      }
    } catch (const std::exception& error) {
      verdict->failures.push_back(fmt::format("{}: {}", check.variant, error.what()));
      break;  // a GPU's fault lasts, and would fail all that follow
    }
    if (progress) progress("checking the kernels", ++done, checks.size());
  }
  return verdicts;
}

Report examine(DeviceOptions options, const Progress& progress) {
  const DeviceTraits& traits = options.backend().traits();
  const bool is_gpu = traits.own_memory;
  Report report;
  if (is_gpu) report.memory = options.backend().read_memory(options.name.ordinal);
  const std::unique_ptr<Device> device = open_device(options);
  const std::unique_ptr<Device> cpu =
      open_device({.threads = options.threads, .max_isa = is_gpu ? options.max_isa : CpuIsa::portable});
  report.device = device->name();

  std::vector<Check> checks;
  add_dense_checks(checks);
  const auto products = std::ranges::count(checks, checks.front().op, &Check::op);
  add_attention_checks(checks);
  report.verdicts = compare(checks, *device, *cpu, progress);
  options.precision = Precision::f16;
  const std::unique_ptr<Device> in_f16 = is_gpu && report.passed() ? open_device(options) : nullptr;
  if (in_f16) {
    Verdict verdict = compare(std::span(checks).first(products), *in_f16, *cpu, progress).front();
    verdict.op += " in f16";
    report.verdicts.insert(report.verdicts.begin() + 1, verdict);
  }
  if (!report.passed()) return report;

  report.rates = is_gpu ? measure_rates(device.get(), cpu.get()) : measure_rates(nullptr, device.get());
  for (const int rows : {1, 2, 8, is_gpu ? 2048 : 32}) report.products.push_back(time_product(*device, rows));
  if (in_f16) {
    report.products.back().precision = Precision::int8;
    report.products.emplace_back(time_product(*in_f16, report.products.back().rows)).precision = Precision::f16;
  }
  return report;
}

}  // namespace tidepool::doctor

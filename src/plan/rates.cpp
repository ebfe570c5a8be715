#include "plan/rates.h"

#include <algorithm>
#include <future>

#include "base/stopwatch.h"

namespace tidepool {
namespace {

// Copies a block from the host to a GPU, again and again.
class BusTraffic {
 public:
  explicit BusTraffic(Device& gpu) : gpu_(gpu), from_(gpu.allocate_host(kBytes)), to_(gpu.allocate(kBytes)) {}

  // The best counts, since an idle link takes some milliseconds to reach its speed.
  double best_rate() {
    constexpr int kTrials = 8;
    double best = 0;
    for (int trial = 0; trial < kTrials; ++trial) {
      const Stopwatch watch;
      copy();
      best = std::max(best, kBytes / watch.seconds());
    }
    return best;
  }

  double mean_rate_during(const std::future<double>& other) {
    const Stopwatch watch;
    double bytes = 0;
    for (; other.wait_for(std::chrono::seconds(0)) != std::future_status::ready; bytes += kBytes) copy();
    return bytes / watch.seconds();
  }

 private:
  static constexpr size_t kBytes = size_t{64} << 20;

  void copy() {
    gpu_.copy(to_.data(), from_.data(), kBytes);
    gpu_.synchronize();
  }

  Device& gpu_;
  Buffer from_;
  Buffer to_;
};

}  // namespace

Rates measure_rates(Device* gpu, Device* cpu) {
  Rates rates{.measured = true};
  if (cpu != nullptr) rates.cpu = cpu->measure_read_bandwidth();
  if (gpu == nullptr) return rates;
  rates.gpu = gpu->measure_read_bandwidth();
  BusTraffic traffic(*gpu);
  rates.bus = traffic.best_rate();
  double together = rates.cpu_and_bus;
  if (cpu != nullptr) {
    std::future<double> reading = std::async(std::launch::async, [cpu] { return cpu->measure_read_bandwidth(); });
    together = traffic.mean_rate_during(reading);
    together += reading.get();
  }
  rates.cpu_and_bus = std::max({together, rates.cpu, rates.bus});
  return rates;
}

}  // namespace tidepool

#include <algorithm>
#include <cmath>

#include "base/stopwatch.h"
#include "device/cpu/dense_kernels.h"
#include "device/cpu/ops.h"

namespace tidepool::cpu {

double measure_read_bandwidth(Context& context) {
  // Far more than the caches hold, which grow with the number of cores.
  constexpr size_t kTaskFloats = size_t{2} << 20;
  const int tasks = std::clamp(4 * context.threads.size(), 32, 256);
  const Buffer memory = allocate(tasks * kTaskFloats * sizeof(float));
  const auto part = [&](int task) { return memory.data<float>() + task * kTaskFloats; };
  context.threads.for_each(tasks, [&](int task, int /*thread*/) { std::fill_n(part(task), kTaskFloats, 1.0F); });
  double best = INFINITY;
  for (int repeat = 0; repeat < 5; ++repeat) {
    const Stopwatch watch;
    context.threads.for_each(tasks, [&](int task, int /*thread*/) {
      *part(task) = TIDEPOOL_KERNEL(context.isa, largest_value)(part(task), kTaskFloats);
    });
    best = std::min(best, watch.seconds());
  }
  return static_cast<double>(memory.bytes()) / best;
}

}  // namespace tidepool::cpu

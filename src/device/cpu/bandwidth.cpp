#include <algorithm>
#include <chrono>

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
  auto best = std::chrono::duration<double>::max();
  for (int repeat = 0; repeat < 5; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    context.threads.for_each(tasks, [&](int task, int /*thread*/) {
      *part(task) = TIDEPOOL_KERNEL(context.isa, largest_value)(part(task), kTaskFloats);
    });
    best = std::min<std::chrono::duration<double>>(best, std::chrono::steady_clock::now() - start);
  }
  return static_cast<double>(memory.bytes()) / best.count();
}

}  // namespace tidepool::cpu

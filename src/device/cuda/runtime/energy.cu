#include "device/cuda/runtime/energy.cuh"

#include <dlfcn.h>

#include <array>

namespace tidepool::cuda {
namespace {

// The management library comes with the driver, and a container may lack it, so it is not linked.
struct Nvml {
  Nvml() {
    void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    if (library == nullptr) return;
    const auto start = reinterpret_cast<int (*)()>(dlsym(library, "nvmlInit_v2"));
    if (start == nullptr || start() != 0) return;
    find_card = reinterpret_cast<decltype(find_card)>(dlsym(library, "nvmlDeviceGetHandleByPciBusId_v2"));
    read_energy = reinterpret_cast<decltype(read_energy)>(dlsym(library, "nvmlDeviceGetTotalEnergyConsumption"));
  }

  int (*find_card)(const char* bus, void** card) = nullptr;
  int (*read_energy)(void* card, unsigned long long* millijoules) = nullptr;
};

}  // namespace

std::optional<double> read_joules(const Context& context) {
  static const Nvml nvml;
  std::array<char, 32> bus{};
  TIDEPOOL_CUDA_CHECK(cudaDeviceGetPCIBusId(bus.data(), bus.size(), context.ordinal()));
  void* card = nullptr;
  unsigned long long millijoules = 0;
  if (nvml.find_card == nullptr || nvml.read_energy == nullptr || nvml.find_card(bus.data(), &card) != 0 ||
      nvml.read_energy(card, &millijoules) != 0)
    return std::nullopt;
  return static_cast<double>(millijoules) / 1000;
}

}  // namespace tidepool::cuda

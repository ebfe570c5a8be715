#pragma once

#include "device/cuda/experts/work.cuh"

namespace tidepool::cuda {

// What the kernels keep of an ExpertCache from step to step.
struct ExpertTables {
  struct Counters {
    unsigned long long chosen;  // the type is that of CUDA's atomics
    unsigned long long missed;
    uint32_t clock;  // steps so far
  };

  ExpertTables(Arena& arena, int experts, int slot_count)
      : slots(slot_count),
        counters(arena.take<Counters>(1)),
        heat(arena.take<float>(experts)),
        slot_of(arena.take<int>(experts)),
        owners(arena.take<int>(slots)),
        used_at(arena.take<uint32_t>(slots)),
        bytes(static_cast<int>(arena.bytes() / 16 * 16)) {}

  int slots;
  Counters* counters;
  float* heat;
  int* slot_of;  // or -1
  int* owners;
  uint32_t* used_at;
  int bytes;                            // of all those, in whole lines of a prefetch
  std::byte* held = nullptr;            // [slots] experts
  const std::byte* backings = nullptr;  // [experts], pinned
};

// Some of a layer's routed experts on the GPU, the rest pinned. Kernels decide and copy, so a step replays.
class ExpertCache {
 public:
  // Fills the slots at `held` from the backings, where the experts lie packed.
  ExpertCache(const Context& context, const ExpertForm& form, const ExpertSlots& slots, std::byte* held,
              Buffer backings);

  // Between routing and the products: brings the chosen experts and writes work.addresses.
  void fetch(const ExpertWork& work) const;
  ExpertUse read_use() const;

 private:
  const Context& context_;
  int experts_;
  Buffer backings_;
  Buffer storage_;
  ExpertTables tables_;
};

}  // namespace tidepool::cuda

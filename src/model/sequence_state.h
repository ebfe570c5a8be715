#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kv/store/host_tier.h"
#include "model/step.h"

namespace tidepool {

// What each sequence has on one device beside its chunks, and of a fixed size: recurrent state, rings of sliding
// windows, the row that a prediction head carries. It is saved whole, as its parts in the order that they were added.
class SequenceState {
 public:
  SequenceState(Device& device, const StepLimits& limits)
      : device_(device),
        sequences_(limits.kv.sequences),
        slot_count_(limits.saved_states),
        slab_bytes_(limits.kv.slab_bytes) {}

  static void plan(size_t sequence_bytes, const StepLimits& limits, MemoryUse& use);

  // Returns [sequences][sequence_bytes] of zeros, which is the state of an empty sequence.
  std::byte* add(size_t sequence_bytes);
  // Starts to pin the slots' memory. No part may be added after this.
  void reserve_slots();

  size_t sequence_bytes() const;

  void clear(int sequence);
  // Neither waits for the device. `bytes` is in host memory.
  void save(int sequence, std::span<std::byte> bytes);
  void restore(int sequence, std::span<const std::byte> bytes);

  // As HostTier::prepare, for so many leading slots.
  bool prepare_slots(int count, const Wakeup& wakeup) { return !slots_ || slots_->prepare(count, wakeup); }
  // One of the planned places for a saved state. The first is false if its memory cannot be had.
  bool reserve_slot(int index) { return !slots_ || slots_->reserve(index + 1) > index; }
  std::span<std::byte> slot(int index);

 private:
  std::span<std::byte> part_of(const Buffer& all, int sequence) const;

  Device& device_;
  int sequences_;
  int slot_count_;
  size_t slab_bytes_;
  std::vector<Buffer> parts_;
  std::optional<HostTier> slots_;
};

}  // namespace tidepool

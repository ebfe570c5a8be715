#include "model/sequence_state.h"

#include "base/assert.h"

namespace tidepool {

void SequenceState::plan(size_t sequence_bytes, const StepLimits& limits, MemoryUse& use) {
  use.state_bytes += sequence_bytes * limits.kv.sequences;
  use.host_bytes += sequence_bytes * limits.saved_states;
}

std::byte* SequenceState::add(size_t sequence_bytes) {
  TIDEPOOL_ASSERT(!slots_);
  const Buffer& all = parts_.emplace_back(device_.allocate(sequence_bytes * sequences_));
  device_.fill(all.data(), 0, all.bytes());
  return all.data();
}

void SequenceState::reserve_slots() {
  if (!parts_.empty() && slot_count_ > 0) slots_.emplace(device_, slot_count_, sequence_bytes(), slab_bytes_);
}

size_t SequenceState::sequence_bytes() const {
  size_t bytes = 0;
  for (const Buffer& all : parts_) bytes += all.bytes() / sequences_;
  return bytes;
}

void SequenceState::clear(int sequence) {
  for (const Buffer& all : parts_) {
    const std::span<std::byte> part = part_of(all, sequence);
    device_.fill(part.data(), 0, part.size());
  }
}

void SequenceState::save(int sequence, std::span<std::byte> bytes) {
  for (const Buffer& all : parts_) {
    const std::span<std::byte> part = part_of(all, sequence);
    device_.copy(bytes.data(), part.data(), part.size());
    bytes = bytes.subspan(part.size());
  }
}

void SequenceState::restore(int sequence, std::span<const std::byte> bytes) {
  for (const Buffer& all : parts_) {
    const std::span<std::byte> part = part_of(all, sequence);
    device_.copy(part.data(), bytes.data(), part.size());
    bytes = bytes.subspan(part.size());
  }
}

std::span<std::byte> SequenceState::slot(int index) {
  return slots_ ? std::span(slots_->backing(index).data, sequence_bytes()) : std::span<std::byte>();
}

std::span<std::byte> SequenceState::part_of(const Buffer& all, int sequence) const {
  const size_t bytes = all.bytes() / sequences_;
  return {all.data() + sequence * bytes, bytes};
}

}  // namespace tidepool

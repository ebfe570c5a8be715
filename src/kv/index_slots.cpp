#include "kv/index_slots.h"

#include <utility>

#include "base/assert.h"

namespace tidepool {

IndexSlots::IndexSlots(int slots, int chunks) : slot_of_(chunks) {
  for (int slot = 0; slot < slots; ++slot)
    slots_.push_back({.queue = &unlocked_, .entry = unlocked_.insert(unlocked_.end(), slot)});
}

void IndexSlots::assign(int chunk) {
  TIDEPOOL_ASSERT(!find(chunk) && !all_locked());
  const int slot = unlocked_.front();
  if (const std::optional<int> earlier = std::exchange(slots_[slot].chunk, chunk)) slot_of_[*earlier].reset();
  slot_of_[chunk] = slot;
  lock(chunk);
}

void IndexSlots::vacate(int chunk) {
  move(chunk, unlocked_, unlocked_.begin());
  if (const std::optional<int> slot = std::exchange(slot_of_[chunk], std::nullopt)) slots_[*slot].chunk.reset();
}

void IndexSlots::move(int chunk, Queue& to, Queue::iterator before) {
  if (const std::optional<int> slot = find(chunk))
    to.splice(before, *std::exchange(slots_[*slot].queue, &to), slots_[*slot].entry);
}

}  // namespace tidepool

#pragma once

#include <list>
#include <optional>
#include <vector>

namespace tidepool {

// Which chunks have a slot in the devices' index. A chunk's slot is locked while sequences hold it. It then keeps the
// slot until another chunk needs one, so a conversation that soon comes back finds its codes and pooled pages in place.
class IndexSlots {
 public:
  IndexSlots(int slots, int chunks);
  IndexSlots(const IndexSlots&) = delete;  // the slots refer to the queues
  IndexSlots& operator=(const IndexSlots&) = delete;

  int size() const { return static_cast<int>(slots_.size()); }
  std::optional<int> find(int chunk) const { return slot_of_[chunk]; }
  bool all_locked() const { return unlocked_.empty(); }

  // Gives a chunk that has none a locked slot: an empty one, or else the one that has been unlocked for longest.
  void assign(int chunk);
  // These do nothing for a chunk without a slot.
  void lock(int chunk) { move(chunk, locked_, locked_.end()); }
  void unlock(int chunk) { move(chunk, unlocked_, unlocked_.end()); }
  void vacate(int chunk);

 private:
  using Queue = std::list<int>;

  struct Slot {
    std::optional<int> chunk;
    Queue* queue;
    Queue::iterator entry;
  };

  void move(int chunk, Queue& to, Queue::iterator before);

  std::vector<std::optional<int>> slot_of_;  // per chunk
  std::vector<Slot> slots_;
  Queue locked_;
  Queue unlocked_;  // in the order in which they are given out
};

}  // namespace tidepool

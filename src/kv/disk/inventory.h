#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "kv/disk/folder.h"

namespace tidepool::disk {

// A picture of a folder, which decides what leaves it: of the entries that no other one needs, the oldest, where an
// entry ages as much faster as it takes more bytes for each token that it spares. A chunk needs the chunk before it,
// and a state the chunks up to it. It touches no file.
class Inventory {
 public:
  explicit Inventory(std::vector<Entry> entries = {});

  size_t bytes() const { return bytes_; }

  // Replaces what is known of the same file.
  void add(Entry entry);
  // Removes and returns the next to go. If the room is for `incoming`, spares the prefix that it continues.
  std::optional<Entry> take_victim(const std::optional<DiskKey>& incoming, Time now);

  // The last chunk of each prefix, the most recently used first.
  std::vector<Entry> prefix_ends() const;

 private:
  struct Item {
    Entry entry;
    size_t cost = 1;  // its bytes for each token, against a full chunk's; a power of two
  };

  struct Older {
    bool operator()(const Item* a, const Item* b) const;
  };

  // All that goes by one name.
  struct Node {
    std::vector<const Item*> items;
    int chunks_after = 0;
    int states_after = 0;

    const Entry* find(DiskKey::Part part) const;
  };

  size_t cost_of(const Entry& entry) const;
  Entry take(const Item& item);
  void link(const Entry& entry, int change);
  void review(ShortName name);
  std::optional<ShortName> last_state_before(const DiskKey& key) const;
  bool is_continued_by(const Entry& entry, const DiskKey& incoming) const;

  std::unordered_map<std::string, Item> items_;  // by path
  std::unordered_map<ShortName, Node> nodes_;
  std::map<size_t, std::set<const Item*, Older>> unneeded_;  // by cost
  size_t bytes_ = 0;
};

}  // namespace tidepool::disk

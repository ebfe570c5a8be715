#pragma once

#include <cstddef>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "kv/disk/folder.h"

namespace tidepool::disk {

// A picture of a folder, which decides what leaves it: of the entries that no other one needs, the least recently
// used. A chunk needs the chunk before it, and a state the chunks up to it. It touches no file.
class Inventory {
 public:
  explicit Inventory(std::vector<Entry> entries = {});

  size_t bytes() const { return bytes_; }

  // Replaces what is known of the same file.
  void add(Entry entry);
  // Removes and returns the next to go. If the room is for `incoming`, spares the prefix that it continues.
  std::optional<Entry> take_victim(const std::optional<DiskKey>& incoming);

  // The last chunk of each prefix, the most recently used first.
  std::vector<Entry> prefix_ends() const;

 private:
  struct Older {
    bool operator()(const Entry& a, const Entry& b) const;
  };

  // All that goes by one name.
  struct Node {
    std::optional<ShortName> parent;  // set while its chunk is here
    int chunks_after = 0;
    int states_needing = 0;
    bool has_state = false;
  };

  using Entries = std::set<Entry, Older>;

  Entry take(Entries::const_iterator position);
  void link(const Entry& entry, int change);
  std::optional<ShortName> last_state_before(const DiskKey& key) const;
  bool is_needed(const Entry& entry, const std::optional<DiskKey>& incoming) const;

  Entries entries_;
  std::unordered_map<std::string, Entries::const_iterator> by_path_;
  std::unordered_map<ShortName, Node> nodes_;
  size_t bytes_ = 0;
};

}  // namespace tidepool::disk

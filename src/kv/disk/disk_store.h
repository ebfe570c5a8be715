#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "base/token.h"
#include "kv/disk/folder.h"
#include "kv/disk/inventory.h"

namespace tidepool::disk {

// Reads and writes a folder within a budget, and turns trouble into warnings. Every call waits for the disk.
class DiskStore {
 public:
  DiskStore(const std::filesystem::path& folder, size_t budget_bytes);

  // For any thread.
  bool contains(const DiskKey& key) const { return trusted_ && find_entry(folder_.path_of(key)); }
  // The entries that end within these tokens of one chunk, which starts at `begin`. The longest come first, and a chunk
  // before its state.
  std::vector<DiskKey> entries_within(const Digest& parent, int begin, std::span<const Token> tokens) const;
  bool read(const DiskKey& key, const Place& place);
  size_t stored_bytes() const { return stored_bytes_; }

  // For one thread at a time.
  void write(const DiskKey& key, Parts payload);
  // Returns the indices of those that are not there.
  std::vector<size_t> touch(std::span<const DiskKey> keys) const;
  // Looks at what is there, which other processes change too.
  void take_stock();
  // Does that if this process has written since, and evicts whatever is over the budget.
  void settle();

 private:
  enum class Trouble : uint8_t { unreadable, damaged, newer, other_length, unwritable, over_budget, count };

  bool first_time(Trouble trouble) { return !seen_[static_cast<size_t>(trouble)].exchange(true); }
  void warn_unwritable();
  bool is_stored(const DiskKey& key, size_t file_bytes);
  bool store(const DiskKey& key, Parts payload);
  bool store_on_full_disk(const DiskKey& key, Parts payload);
  // Until the entries take at most so much.
  bool evict_to(size_t bytes, const std::optional<DiskKey>& incoming);

  const Folder folder_;
  const std::string shown_path_;
  const size_t budget_bytes_;
  bool trusted_ = true;
  std::array<std::atomic<bool>, static_cast<size_t>(Trouble::count)> seen_{};
  std::atomic<size_t> stored_bytes_ = 0;

  Inventory inventory_;
  size_t room_bytes_ = budget_bytes_;      // less once the disk has been full, until the next stock is taken
  size_t bytes_since_stock_ = 0;           // written by this process
  std::unordered_set<ShortName> missing_;  // chunks that could not be stored, so that what follows is of no use
};

}  // namespace tidepool::disk

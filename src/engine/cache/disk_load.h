#pragma once

#include <deque>
#include <future>
#include <optional>
#include <span>
#include <vector>

#include "engine/cache/memory_cache.h"
#include "kv/disk/disk_tier.h"

namespace tidepool {

// Brings into the memory cache whatever the disk has that lets a sequence resume further into a text: first the chunks,
// then a state. Other threads search and read. It ends early, with what it has, if an entry cannot be read, there is no
// room, or the text is evicted meanwhile. It may be destroyed at any time.
class DiskLoad {
 public:
  // `resumable` is how far memory alone takes a sequence.
  DiskLoad(Runner& runner, MemoryCache& memory, DiskTier& tier, const Digest& root, std::span<const Token> tokens,
           int resumable);
  DiskLoad(const DiskLoad&) = delete;
  DiskLoad& operator=(const DiskLoad&) = delete;
  ~DiskLoad();

  // Takes in what has been read, and begins no copy after `seconds`. False if it is done or waits for the disk.
  // Unless it is `alone`, it leaves chunks for later if their host memory is still being pinned.
  bool advance(double seconds, bool alone);
  bool done() const { return !search_.valid() && chunk_reads_.empty() && !state_read_.valid(); }

 private:
  void read_ahead();
  void take_chunks(double seconds);
  void read_state();
  void take_state();
  void give_up();
  // The text as far as it is loaded, if memory still has all that.
  std::optional<PrefixTree::Match> find_loaded();
  void set_loaded(const PrefixTree::Match& text);

  Runner& runner_;
  MemoryCache& memory_;
  DiskTier& tier_;
  Digest root_;
  std::vector<Token> tokens_;
  int loaded_ = 0;             // tokens
  std::optional<int> spared_;  // the last of their chunks

  std::future<DiskTier::Found> search_;
  DiskTier::Found found_;
  size_t chunks_taken_ = 0;
  std::deque<std::future<std::vector<std::byte>>> chunk_reads_;  // of the next ones
  std::optional<int> slot_;
  std::future<bool> state_read_;  // into that
};

}  // namespace tidepool

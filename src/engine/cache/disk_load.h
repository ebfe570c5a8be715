#pragma once

#include <deque>
#include <future>
#include <optional>
#include <span>
#include <vector>

#include "base/stopwatch.h"
#include "engine/cache/memory_cache.h"
#include "kv/disk/disk_tier.h"

namespace tidepool {

// Brings into the memory cache whatever the disk has that lets a sequence resume further into a text: first the chunks,
// then a state. Other threads search, read and copy. It ends early, with what it has, if an entry cannot be read, there
// is no room, or the text is evicted meanwhile. It may be destroyed at any time.
class DiskLoad {
 public:
  // `resumable` is how far memory alone takes a sequence.
  DiskLoad(Runner& runner, MemoryCache& memory, DiskTier& tier, const Digest& root, std::span<const Token> tokens,
           int resumable);
  DiskLoad(const DiskLoad&) = delete;
  DiskLoad& operator=(const DiskLoad&) = delete;
  ~DiskLoad();

  // Takes in what has been read, and asks for more. False if it is done or waits for another thread.
  // Unless it is `alone`, it keeps to a rate.
  bool advance(bool alone);
  bool done() const { return !search_.valid() && !wants_chunks() && !wants_state() && !state_read_.valid(); }

 private:
  struct ChunkRead {
    int chunk;  // which the load holds
    int end;
    std::future<bool> filled;
  };

  bool wants_chunks() const { return !chunk_reads_.empty() || chunks_asked_ < found_.chunks.size(); }
  bool wants_state() const { return found_.state && !state_asked_; }
  bool read_ahead(bool alone);
  void read_chunk(const DiskKey& key);
  bool take_chunks();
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
  size_t chunks_asked_ = 0;
  Stopwatch since_asked_;
  std::deque<ChunkRead> chunk_reads_;  // the last of those
  bool state_asked_ = false;
  std::optional<int> slot_;
  std::future<bool> state_read_;  // into that
};

}  // namespace tidepool

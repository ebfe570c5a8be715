#pragma once

#include <atomic>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/future.h"
#include "base/token.h"
#include "kv/disk/disk_store.h"
#include "kv/disk/task_queue.h"

namespace tidepool {

// A folder of checksummed files that several processes may share. Threads of its own do the work, and no call waits for
// the disk unless it says so. Trouble with the folder never throws: the entry is skipped, with one warning for each
// kind of trouble.
class DiskTier {
 public:
  // The parts of an entry, and what keeps them in place until the disk is done with them.
  struct Borrowed {
    std::vector<std::span<std::byte>> parts;
    std::shared_ptr<void> loan;
  };

  // What a reader has of a text, and wants.
  struct Query {
    Digest root{};
    std::vector<Token> tokens;
    int in_memory = 0;  // the leading tokens whose full chunks it has
    int resumable = 0;  // how far it gets without the disk
    bool stateful = false;
  };

  // What takes it furthest.
  struct Found {
    std::vector<DiskKey> chunks;  // one after the other, from the end of what is in memory
    std::optional<DiskKey> state;
  };

  // `on_done` is called on one of its threads whenever a future has become ready or a write has ended.
  DiskTier(const std::filesystem::path& folder, size_t budget_bytes, const std::function<void()>& on_done = {});
  // Finishes the writes that are queued.
  ~DiskTier();

  std::future<Found> search(Query query);
  // False unless the entry is intact and of a length that the caller `expects`. Only then does a reader call `take`.
  std::future<bool> read(const DiskKey& key, std::function<bool(size_t)> expects,
                         std::function<void(std::span<const std::byte>)> take);
  std::future<bool> read_into(const DiskKey& key, Borrowed place);

  // A write does nothing if the entry is there. Old entries make room for it.
  void write(const DiskKey& key, std::vector<std::byte> bytes);
  void write_from(const DiskKey& key, Borrowed payload);
  // The writer calls `make` when the entry's turn has come.
  void write_made(const DiskKey& key, std::function<std::vector<std::byte>()> make);
  // What write() holds for now.
  size_t queued_bytes() const { return queued_bytes_; }
  // Waits for all writes.
  void flush();

  // Marks entries, a prefix from its start, as just used. Of those used together the last go first, since a chunk is
  // worth nothing without the ones before it. Yields the indices of those that are missing once earlier writes are
  // done.
  std::future<std::vector<size_t>> touch(std::vector<DiskKey> keys);

  size_t stored_bytes() const { return store_.stored_bytes(); }

 private:
  disk::DiskStore store_;
  std::atomic<size_t> queued_bytes_ = 0;
  disk::TaskQueue writer_;  // makes every change to the folder, in the order asked
  disk::TaskQueue readers_;
  disk::TaskQueue searcher_;  // every request waits for a search, so those must not queue behind a long load
};

}  // namespace tidepool

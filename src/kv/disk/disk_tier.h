#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "kv/disk/disk_key.h"

namespace tidepool {

// A folder of checksummed files that several processes may share. Trouble with it never throws: the entry is skipped,
// with one warning for each kind of trouble.
class DiskTier {
 public:
  using Bytes = std::shared_ptr<const std::vector<std::byte>>;

  DiskTier(const std::filesystem::path& folder, size_t budget_bytes);
  // Finishes the writes that are queued.
  ~DiskTier();

  // What is on the disk under this parent, whoever wrote it.
  std::vector<DiskKey> list(const Digest& parent);

  // Whether the entry is neither there nor queued.
  bool lacks(const DiskKey& key) const;

  // Fills the parts in turn. False unless the entry is intact and exactly that long. Any thread may call it.
  bool read(const DiskKey& key, std::span<const std::span<std::byte>> into);

  // Queues a write, which does nothing if the entry is there. Old entries make room for it. It first waits
  // until the queue is short.
  void write(const DiskKey& key, Bytes bytes);
  // Whether the queue is short. It does not wait.
  bool ready_to_write() const;
  // Waits for the queue to empty.
  void flush();

  // Marks entries, a prefix from its start, as just used. Of those used together the last go first, since a chunk is
  // worth nothing without the ones before it. It does not wait.
  void touch(std::vector<DiskKey> keys);

  size_t stored_bytes() const;

 private:
  class Writer;

  std::unique_ptr<Writer> writer_;
};

}  // namespace tidepool

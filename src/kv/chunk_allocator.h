#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <vector>

#include "device/batch.h"

namespace tidepool {

// A chunk lives while anything holds it: any number of sequences, and the prefix cache.
enum class Holder : uint8_t { sequence, cache };

// Holds some of the bytes of every chunk, and does with them what the allocator says.
class ChunkStorage {
 public:
  virtual ~ChunkStorage() = default;

  // Tries to get the memory for so many leading ids. Returns how many have theirs, which may be more or fewer.
  virtual int reserve(int chunks) { return chunks; }
  // A sequence's new chunk is open: it is about to be written. The cache's is sealed from the start.
  virtual void create(int chunk, Holder holder) = 0;
  virtual void destroy(int chunk) = 0;
  virtual void copy(int from, int to) = 0;
  // A sealed chunk does not change until it is reopened. Either call may find the chunk in that state already.
  virtual void seal(int chunk) = 0;
  virtual void reopen(int chunk) = 0;
  // The chunk is now a sequence's `index`th.
  virtual void map(int sequence, int index, int chunk) = 0;
};

// Gives out chunk ids and knows who holds each. There is one for a model, so a chunk has one id on all its devices and
// in its drafter. It works on integers alone.
class ChunkAllocator {
 public:
  ChunkAllocator(int chunks, int sequences);

  void add_storage(ChunkStorage& storage) { storages_.push_back(&storage); }

  // Tries to get the memory for the next `count` chunks to be created. Returns zero, or else how many free chunks lack
  // theirs. Those are the last to be given out.
  int reserve(int count);

  // Gives a span's sequence open chunks for its rows. One that others hold too is copied first.
  void open(const Span& span);
  // The free chunks that open() takes for a sequence's tokens from `start` up to `end`.
  int chunks_needed(int sequence, int start, int end) const;
  // Drops a sequence's tokens from `length` on, and seals the chunks that are now full.
  void keep(int sequence, int length);
  // Gives an empty sequence these chunks, which the prefix cache holds.
  void attach(int sequence, std::span<const int32_t> chunks);
  std::span<const int32_t> chunks(int sequence) const { return tables_[sequence].chunks; }

  // The prefix cache's holds. Its new chunk is yet to be filled.
  int create_retained() { return create(Holder::cache); }
  void retain(int chunk);
  void release(int chunk) { release(chunk, Holder::cache); }

  // By sequences, like the next.
  bool in_use(int chunk) const { return holds_[chunk].sequences > 0; }
  int used_chunks() const { return used_chunks_; }
  int free_chunks() const { return static_cast<int>(free_.size()); }

 private:
  struct Holds {
    int sequences = 0;
    int cache = 0;
  };

  struct Table {
    std::vector<int32_t> chunks;
    int sealed = 0;  // the leading ones that are known to be
  };

  bool shared(int chunk) const { return holds_[chunk].sequences + holds_[chunk].cache > 1; }
  int create(Holder holder);
  void hold(int chunk, Holder holder);
  void release(int chunk, Holder holder);
  void append(int sequence, int chunk);
  void make_writable(int sequence, int index);

  std::vector<ChunkStorage*> storages_;
  std::vector<Holds> holds_;   // per chunk
  std::vector<Table> tables_;  // per sequence
  int used_chunks_ = 0;
  // The lowest is taken first, which keeps the host tier small and a sequence's chunks evenly spaced.
  std::set<int> free_;
};

}  // namespace tidepool

#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "base/wakeup.h"
#include "device/batch.h"
#include "kv/index_slots.h"

namespace tidepool {

// A chunk lives while anything holds it: any number of sequences, and the prefix cache.
enum class Holder : uint8_t { sequence, cache };

struct Chunk {
  int id = 0;
  std::optional<int> slot;  // in the index; only a sealed chunk may lack one
};

// What some rows take: free chunks, and index slots that no sequence holds.
struct Room {
  int chunks = 0;
  int slots = 0;

  Room& operator+=(const Room& more) { return *this = {.chunks = chunks + more.chunks, .slots = slots + more.slots}; }
};

enum class Vacancy : uint8_t {
  enough,
  coming,  // once other threads have pinned memory, or given back the chunks that they copy
  lacking,
};

// Holds some of the bytes of every chunk, and does with them what the allocator says.
class ChunkStorage {
 public:
  virtual ~ChunkStorage() = default;

  // Tries to get the memory for so many leading ids. Returns how many have theirs, which may be more or fewer.
  virtual int reserve(int chunks) { return chunks; }
  // Begins to, and says whether reserve() would now return at once. If not, it signals when that may have changed.
  virtual bool prepare(int /*chunks*/, const Wakeup& /*wakeup*/) { return true; }
  // A sequence's new chunk is open: it is about to be written. The cache's is sealed from the start.
  virtual void create(Chunk chunk, Holder holder) = 0;
  virtual void destroy(Chunk chunk) = 0;
  // From a sealed chunk to an open one.
  virtual void copy(Chunk from, Chunk to) = 0;
  // A sealed chunk does not change until it is reopened. Either call may find the chunk in that state already.
  virtual void seal(Chunk chunk) = 0;
  virtual void reopen(Chunk chunk) = 0;
  // A sealed chunk that had no slot has got one.
  virtual void load_index(Chunk chunk) = 0;
  // The chunk is now a sequence's `index`th.
  virtual void map(int sequence, int index, Chunk chunk) = 0;
};

// Gives out chunk ids and index slots, and knows who holds each. There is one for a model, so a chunk has one id and
// one slot on all its devices and in its drafter. It works on integers alone.
class ChunkAllocator {
 public:
  struct Limits {
    int chunks = 0;
    int index_slots = 0;
    int sequences = 0;
  };

  explicit ChunkAllocator(const Limits& limits);

  void add_storage(ChunkStorage& storage) { storages_.push_back(&storage); }

  // Tries to get the memory for the next `count` chunks to be created. Returns zero, or else how many free chunks lack
  // theirs. Those are the last to be given out.
  int reserve(int count);
  // As ChunkStorage's.
  bool prepare(int count, const Wakeup& wakeup);

  // Gives a span's sequence open chunks for its rows, and all of its index. A chunk that others hold too is copied
  // first.
  void open(const Span& span);
  // What open() takes for a sequence's tokens from `start` up to `end`.
  Room room_needed(int sequence, int start, int end) const;
  // Drops a sequence's tokens from `length` on, and seals the chunks that are now full.
  void keep(int sequence, int length);
  // Gives an empty sequence these chunks, which the prefix cache holds. Some may be without their index.
  void attach(int sequence, std::span<const int32_t> chunks);
  // Brings back the index of at most so many of them, as far as there are slots.
  void load_index(int sequence, int most_chunks);
  bool has_index(int sequence) const { return tables_[sequence].mapped == std::ssize(tables_[sequence].chunks); }

  std::span<const int32_t> chunks(int sequence) const { return tables_[sequence].chunks; }
  Chunk find(int chunk) const { return {.id = chunk, .slot = slots_.find(chunk)}; }

  // The prefix cache's holds. Its new chunk is yet to be filled.
  int create_retained() { return create(Holder::cache); }
  void retain(int chunk);
  void release(int chunk) { release(chunk, Holder::cache); }

  bool shared(int chunk) const { return holds_[chunk].sequences + holds_[chunk].cache > 1; }
  // By sequences, like the next.
  bool in_use(int chunk) const { return holds_[chunk].sequences > 0; }
  int used_chunks() const { return used_chunks_; }
  int free_chunks() const { return static_cast<int>(free_.size()); }
  // Below zero if sequences have attached more chunks than can run together.
  int free_slots() const { return slots_.size() - used_chunks_; }

 private:
  struct Holds {
    int sequences = 0;
    int cache = 0;
  };

  struct Table {
    std::vector<int32_t> chunks;
    int sealed = 0;  // the leading ones that are known to be
    int mapped = 0;  // the leading ones that have their index, and that the storages know as this sequence's
  };

  int ids_spanned(int count) const;
  int create(Holder holder);
  void hold(int chunk, Holder holder);
  void release(int chunk, Holder holder);
  void make_writable(int sequence, int index);

  std::vector<ChunkStorage*> storages_;
  std::vector<Holds> holds_;   // per chunk
  std::vector<Table> tables_;  // per sequence
  IndexSlots slots_;
  int used_chunks_ = 0;
  // The lowest is taken first, which keeps the host tier small and a sequence's chunks evenly spaced.
  std::set<int> free_;
};

}  // namespace tidepool

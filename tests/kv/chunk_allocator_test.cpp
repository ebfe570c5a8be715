#include "kv/chunk_allocator.h"

#include <gmock/gmock.h>

#include <string>

#include "device/page_format.h"

namespace tidepool {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

// Notes what it is told.
class StorageLog final : public ChunkStorage {
 public:
  int reserve(int /*chunks*/) override { return with_memory; }
  void create(Chunk chunk, Holder /*holder*/) override { note("create", chunk); }
  void destroy(Chunk chunk) override { note("destroy", chunk); }
  void copy(Chunk from, Chunk to) override { note("copy " + std::to_string(from.id) + " to", to); }
  void seal(Chunk chunk) override { note("seal", chunk); }
  void reopen(Chunk chunk) override { note("reopen", chunk); }
  void load_index(Chunk chunk) override { note("load", chunk); }
  void map(int /*sequence*/, int index, Chunk chunk) override { note("map " + std::to_string(index) + " to", chunk); }

  std::vector<std::string> take() { return std::exchange(lines_, {}); }

  int with_memory = 8;

 private:
  void note(const std::string& what, Chunk chunk) { lines_.push_back(what + " " + std::to_string(chunk.id)); }

  std::vector<std::string> lines_;
};

class Allocator : public ::testing::Test {
 protected:
  explicit Allocator(int index_slots = 8) : chunks_({.chunks = 8, .index_slots = index_slots, .sequences = 2}) {
    chunks_.add_storage(log_);
  }

  void write(int sequence, int start, int end) {
    const Room room = chunks_.room_needed(sequence, start, end);
    const int free_chunks = chunks_.free_chunks();
    const int free_slots = chunks_.free_slots();
    chunks_.open({.sequence = sequence, .rows = end - start, .start = start});
    EXPECT_EQ(chunks_.free_chunks(), free_chunks - room.chunks);
    EXPECT_EQ(chunks_.free_slots(), free_slots - room.slots);
    chunks_.keep(sequence, end);
  }

  StorageLog log_;
  ChunkAllocator chunks_;
};

TEST_F(Allocator, SaysHowManyFreeChunksLackMemoryOnceOneOfThemIsNeeded) {
  log_.with_memory = 5;
  write(0, 0, 3 * kChunkTokens);
  EXPECT_EQ(chunks_.reserve(2), 0);
  EXPECT_EQ(chunks_.reserve(3), 3);
  log_.with_memory = 8;
  EXPECT_EQ(chunks_.reserve(3), 0);
}

TEST_F(Allocator, SealsAChunkOnceWhenItIsFull) {
  write(0, 0, kChunkTokens + 5);
  EXPECT_THAT(log_.take(), ElementsAre("create 0", "map 0 to 0", "create 1", "map 1 to 1", "seal 0"));
  write(0, kChunkTokens + 5, 2 * kChunkTokens);
  EXPECT_THAT(log_.take(), ElementsAre("reopen 1", "seal 1"));
}

TEST_F(Allocator, RollingBackFreesChunksAndReopensTheLast) {
  write(0, 0, 3 * kChunkTokens);
  log_.take();
  chunks_.keep(0, 10);
  write(0, 10, kChunkTokens + 1);
  EXPECT_THAT(log_.take(), ElementsAre("destroy 2", "destroy 1", "reopen 0", "create 1", "map 1 to 1", "seal 0"));
}

TEST_F(Allocator, ASharedChunkIsCopiedBeforeItChanges) {
  write(0, 0, kChunkTokens + 5);
  for (const int chunk : chunks_.chunks(0)) chunks_.retain(chunk);
  chunks_.attach(1, chunks_.chunks(0));
  EXPECT_EQ(chunks_.used_chunks(), 2);
  log_.take();

  write(1, kChunkTokens + 5, kChunkTokens + 6);
  EXPECT_THAT(log_.take(), ElementsAre("create 2", "copy 1 to 2", "map 1 to 2"));
  EXPECT_THAT(chunks_.chunks(0), ElementsAre(0, 1));
  EXPECT_THAT(chunks_.chunks(1), ElementsAre(0, 2));
}

TEST_F(Allocator, AChunkLivesUntilItsLastHolderLetsGo) {
  write(0, 0, kChunkTokens);
  chunks_.retain(0);
  log_.take();
  chunks_.keep(0, 0);
  EXPECT_THAT(log_.take(), IsEmpty());
  EXPECT_FALSE(chunks_.in_use(0));
  EXPECT_EQ(chunks_.used_chunks(), 0);
  EXPECT_EQ(chunks_.free_chunks(), 7);
  chunks_.release(0);
  EXPECT_THAT(log_.take(), ElementsAre("destroy 0"));
  EXPECT_EQ(chunks_.free_chunks(), 8);
}

class FewSlots : public Allocator {
 protected:
  FewSlots() : Allocator(3) {}

  // Leaves a new text to the cache.
  std::vector<int32_t> cache(int tokens) {
    write(0, 0, tokens);
    std::vector<int32_t> text(chunks_.chunks(0).begin(), chunks_.chunks(0).end());
    for (const int chunk : text) chunks_.retain(chunk);
    chunks_.keep(0, 0);
    log_.take();
    return text;
  }
};

TEST_F(FewSlots, ACachedTextLosesThemFromItsEndAndOnlyThoseComeBack) {
  const std::vector<int32_t> text = cache(3 * kChunkTokens);
  EXPECT_EQ(chunks_.free_slots(), 3);
  cache(2 * kChunkTokens);

  chunks_.attach(0, text);
  EXPECT_THAT(log_.take(), ElementsAre("map 0 to 0"));
  chunks_.load_index(0, 1);
  EXPECT_THAT(log_.take(), ElementsAre("load 1", "map 1 to 1"));
  EXPECT_FALSE(chunks_.has_index(0));
  chunks_.load_index(0, 1);
  EXPECT_THAT(log_.take(), ElementsAre("load 2", "map 2 to 2"));
  EXPECT_TRUE(chunks_.has_index(0));
}

TEST_F(FewSlots, AnEmptyOneGoesBeforeACachedChunks) {
  const std::vector<int32_t> text = cache(2 * kChunkTokens);
  for (int round = 0; round < 3; ++round) {
    write(0, 0, 1);
    chunks_.keep(0, 0);
  }
  chunks_.attach(0, text);
  EXPECT_TRUE(chunks_.has_index(0));
}

TEST_F(FewSlots, ASequenceThatHoldsThemAllCanStillCopyItsLastChunk) {
  chunks_.attach(0, cache(3 * kChunkTokens - 1));
  EXPECT_EQ(chunks_.free_slots(), 0);
  write(0, 3 * kChunkTokens - 1, 3 * kChunkTokens);
  EXPECT_THAT(chunks_.chunks(0), ElementsAre(0, 1, 3));
  EXPECT_FALSE(chunks_.find(2).slot);
}

TEST_F(FewSlots, NoneIsTakenFromASequence) {
  const std::vector<int32_t> first = cache(2 * kChunkTokens);
  chunks_.attach(1, cache(3 * kChunkTokens));
  chunks_.attach(0, first);
  chunks_.load_index(0, 2);
  EXPECT_FALSE(chunks_.has_index(0));
  EXPECT_EQ(chunks_.free_slots(), -2);
  chunks_.keep(1, 0);
  chunks_.load_index(0, 2);
  EXPECT_TRUE(chunks_.has_index(0));
}

}  // namespace
}  // namespace tidepool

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
  void create(int chunk, Holder /*holder*/) override { note("create", chunk); }
  void destroy(int chunk) override { note("destroy", chunk); }
  void copy(int from, int to) override { note("copy " + std::to_string(from) + " to", to); }
  void seal(int chunk) override { note("seal", chunk); }
  void reopen(int chunk) override { note("reopen", chunk); }
  void map(int /*sequence*/, int index, int chunk) override { note("map " + std::to_string(index) + " to", chunk); }

  std::vector<std::string> take() { return std::exchange(lines_, {}); }

  int with_memory = 8;

 private:
  void note(const std::string& what, int chunk) { lines_.push_back(what + " " + std::to_string(chunk)); }

  std::vector<std::string> lines_;
};

class Allocator : public ::testing::Test {
 protected:
  Allocator() { chunks_.add_storage(log_); }

  void write(int sequence, int start, int end) {
    const int expected_free = chunks_.free_chunks() - chunks_.chunks_needed(sequence, start, end);
    chunks_.open({.sequence = sequence, .rows = end - start, .start = start});
    EXPECT_EQ(chunks_.free_chunks(), expected_free);
    chunks_.keep(sequence, end);
  }

  StorageLog log_;
  ChunkAllocator chunks_{8, 2};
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

}  // namespace
}  // namespace tidepool

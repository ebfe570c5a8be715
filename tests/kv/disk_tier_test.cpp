#include "kv/disk/disk_tier.h"

#include <fcntl.h>
#include <gtest/gtest.h>

#include <atomic>
#include <fstream>
#include <optional>

#include "kv/disk/entry_file.h"
#include "kv/disk/folder.h"
#include "kv/prefix/prefix_tree.h"

namespace {

std::atomic<int> files_that_fit = 0;  // in the folder; none for a disk without a limit

}  // namespace

// Stands in for the C library's in this program, so that a disk can be full.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's names are reserved
extern "C" int rename(const char* from, const char* to) noexcept {
  if (files_that_fit > 0) {
    const std::filesystem::recursive_directory_iterator all(std::filesystem::path(from).parent_path());
    if (std::count_if(begin(all), end(all), [](const auto& each) { return each.is_regular_file(); }) > files_that_fit) {
      errno = ENOSPC;
      return -1;
    }
  }
  return renameat(AT_FDCWD, from, AT_FDCWD, to);
}

namespace tidepool {
namespace {

namespace fs = std::filesystem;

class DiskTierTest : public ::testing::Test {
 protected:
  using Keys = std::vector<DiskKey>;
  using Payload = std::vector<std::byte>;

  static constexpr size_t kPayloadBytes = 1000;
  static constexpr size_t kEntryBytes = disk::kHeaderBytes + kPayloadBytes;

  void SetUp() override {
    std::string name = ::testing::TempDir() + "tidepool-XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    folder = name;
    restart();
  }

  void TearDown() override {
    tier.reset();
    files_that_fit = 0;
    fs::remove_all(folder);
  }

  // As a new process would, with a budget of so many entries.
  void restart(size_t entries = 100) { tier.emplace(folder, entries * kEntryBytes); }

  // The chunks of a text that repeats one token.
  static Keys prefix(Token token, int chunks) {
    Keys keys;
    for (int i = 1; i <= chunks; ++i) {
      const Digest parent = keys.empty() ? Digest() : keys.back().name;
      keys.push_back(
          {.parent = parent, .name = chunk_name(parent, std::vector(kChunkTokens, token)), .end = i * kChunkTokens});
    }
    return keys;
  }

  static DiskKey state_after(DiskKey chunk) {
    chunk.part = DiskKey::Part::state;
    return chunk;
  }

  static Payload payload_of(const DiskKey& key) {
    Payload bytes(kPayloadBytes);
    for (size_t i = 0; i < bytes.size(); ++i)
      bytes[i] = static_cast<std::byte>(key.name[i % key.name.size()] + i + static_cast<size_t>(key.part));
    return bytes;
  }

  void store(const Keys& keys) {
    for (const DiskKey& key : keys) tier->write(key, payload_of(key));
    tier->flush();
  }

  // For each key, + if its bytes come back, and - if the read fails.
  std::string readable(const Keys& keys) {
    std::string marks;
    for (const DiskKey& key : keys) {
      Payload bytes(kPayloadBytes);
      const bool intact =
          tier->read_into(key, {.parts = {std::span(bytes).first(300), std::span(bytes).subspan(300)}}).get();
      EXPECT_TRUE(!intact || bytes == payload_of(key));
      marks += intact ? '+' : '-';
    }
    return marks;
  }

  bool lacks(const DiskKey& key) { return !tier->touch({key}).get().empty(); }

  fs::path path_of(const DiskKey& key) const { return disk::Folder(folder).path_of(key); }

  void flip_bits(const DiskKey& key, size_t offset, char bits) const {
    std::fstream file(path_of(key), std::ios::in | std::ios::out | std::ios::binary);
    const auto byte = static_cast<char>(file.seekg(static_cast<std::streamoff>(offset)).get() ^ bits);
    ASSERT_TRUE(file.seekp(static_cast<std::streamoff>(offset)).put(byte).flush());
  }

  fs::path folder;
  std::optional<DiskTier> tier;
};

TEST_F(DiskTierTest, WhatWasQueuedIsThereAfterARestart) {
  Keys keys = prefix(1, 3);
  keys.push_back(state_after(keys.back()));
  for (const DiskKey& key : keys) {
    EXPECT_TRUE(lacks(key));
    tier->write(key, payload_of(key));
    EXPECT_FALSE(lacks(key));
  }
  restart();
  EXPECT_EQ(readable(keys), "++++");
  EXPECT_EQ(readable(prefix(2, 1)), "-");
  tier->flush();
  EXPECT_EQ(tier->stored_bytes(), 4 * kEntryBytes);
}

TEST_F(DiskTierTest, ItsOwnThreadsMakeAndTakeTheBytes) {
  const Keys keys = prefix(1, 2);
  const auto caller = std::this_thread::get_id();
  tier->write_made(keys[0], [&] { return std::this_thread::get_id() == caller ? Payload() : payload_of(keys[0]); });
  tier->flush();
  Payload taken;
  const auto take = [&](std::span<const std::byte> bytes) {
    EXPECT_NE(std::this_thread::get_id(), caller);
    taken.insert(taken.end(), bytes.begin(), bytes.end());
  };
  const auto expects = [](size_t bytes) { return bytes == kPayloadBytes; };
  EXPECT_TRUE(tier->read(keys[0], expects, take).get());
  EXPECT_FALSE(tier->read(keys[1], expects, take).get());
  EXPECT_EQ(taken, payload_of(keys[0]));
}

TEST_F(DiskTierTest, TwoTiersShareAFolder) {
  DiskTier other(folder, 100 * kEntryBytes);
  const Keys keys = prefix(1, 2);
  store(keys);
  EXPECT_EQ(other.search({.tokens = std::vector<Token>(200, 1)}).get().chunks, keys);
  other.write(keys[1], Payload(kPayloadBytes));  // is there, and so stays as it is
  other.flush();
  EXPECT_EQ(readable(keys), "++");
}

TEST_F(DiskTierTest, TheLeastRecentlyUsedTextGoesFirstAndFromItsEnd) {
  restart(6);
  store(prefix(1, 3));
  store(prefix(2, 3));
  tier->touch(prefix(1, 3));
  store(prefix(3, 2));
  EXPECT_EQ(readable(prefix(1, 3)), "+++");
  EXPECT_EQ(readable(prefix(2, 3)), "+--");
  EXPECT_EQ(readable(prefix(3, 2)), "++");
  EXPECT_EQ(tier->stored_bytes(), 6 * kEntryBytes);
}

TEST_F(DiskTierTest, ATextBeyondTheBudgetKeepsItsBeginningAndItsLastState) {
  restart(4);
  const Keys chunks = prefix(1, 6);
  store({chunks[0], chunks[1], state_after(chunks[1])});
  store(chunks);
  EXPECT_EQ(readable(chunks), "+++---");
  EXPECT_EQ(readable({state_after(chunks[1])}), "+");
}

TEST_F(DiskTierTest, ADiskSmallerThanTheBudgetEvicts) {
  files_that_fit = 6;
  for (Token token = 1; token <= 5; ++token) store(prefix(token, 3));
  EXPECT_EQ(readable(prefix(3, 3)) + readable(prefix(4, 3)) + readable(prefix(5, 3)), "---++++++");
  files_that_fit = 0;
  store(prefix(6, 3));
  EXPECT_EQ(tier->stored_bytes(), 9 * kEntryBytes);
}

TEST_F(DiskTierTest, ASearchFindsTheLastPlaceToResumeAmongAnyNumberOfTexts) {
  restart(1000);
  const std::vector<Token> tokens(300, 1);
  const Keys chunks = prefix(1, 3);
  const DiskKey early{.name = chunk_name({}, std::span(tokens).first(20)), .end = 20};
  const DiskKey tail{
      .parent = chunks[2].name, .name = chunk_name(chunks[2].name, std::span(tokens).first(8)), .end = 200};
  store(chunks);
  store({early, state_after(early), state_after(chunks[1]), tail});
  for (const int others : {0, 300}) {
    for (Token token = 2; token < others; ++token) tier->write(prefix(token, 1)[0], Payload(1));
    tier->flush();
    EXPECT_EQ(tier->search({.tokens = tokens, .in_memory = 128, .resumable = 130}).get().chunks,
              (Keys{chunks[2], tail}));
    EXPECT_EQ(tier->search({.tokens = tokens, .in_memory = 192, .resumable = 200}).get().chunks, Keys());
    DiskTier::Found found = tier->search({.tokens = tokens, .in_memory = 64, .stateful = true}).get();
    EXPECT_EQ(found.chunks, Keys{chunks[1]});
    EXPECT_EQ(found.state, state_after(chunks[1]));
    found = tier->search({.tokens = std::vector<Token>(100, 1), .stateful = true}).get();
    EXPECT_EQ(found.chunks, Keys{early});
    EXPECT_EQ(found.state, state_after(early));
  }
}

TEST(Inventory, StatesOfShortTextsGoBeforeAnOlderOneOfALongText) {
  const disk::Time now(std::chrono::hours(1));
  disk::Inventory inventory;
  const auto add_text = [&](uint8_t name, int tokens, std::chrono::minutes age) {
    for (const auto& [part, bytes] : {std::pair(DiskKey::Part::chunk, 1U), {DiskKey::Part::state, 100U}}) {
      inventory.add({.path = disk::file_name(0, {name}, tokens, part),
                     .name = {name},
                     .end = tokens,
                     .part = part,
                     .bytes = bytes,
                     .used = now - age});
    }
  };
  add_text(1, 10'000, std::chrono::minutes(30));
  add_text(2, 300, std::chrono::minutes(5));
  add_text(3, 300, std::chrono::minutes(1));
  std::vector<int> order;
  while (const std::optional<disk::Entry> victim = inventory.take_victim({}, now)) {
    if (victim->part == DiskKey::Part::state) order.push_back(victim->name[0]);
  }
  EXPECT_EQ(order, (std::vector{2, 1, 3}));
  EXPECT_EQ(inventory.bytes(), 0U);
}

TEST_F(DiskTierTest, ASmallerBudgetTrimsTheFolder) {
  const Keys chunks = prefix(1, 4);
  store(chunks);
  store({state_after(chunks[3])});
  restart(3);
  tier->flush();
  EXPECT_EQ(readable(chunks), "+++-");
  EXPECT_EQ(readable({state_after(chunks[3])}), "-");
}

TEST_F(DiskTierTest, ADamagedEntryIsAMissAndIsRemoved) {
  const Keys keys = prefix(1, 1);
  for (const size_t offset : {size_t{0}, size_t{20}, disk::kHeaderBytes - 1, disk::kHeaderBytes, kEntryBytes - 1}) {
    store(keys);
    ASSERT_EQ(readable(keys), "+");
    flip_bits(keys[0], offset, 1);
    EXPECT_EQ(readable(keys), "-") << offset;
    EXPECT_TRUE(lacks(keys[0])) << offset;
  }
  for (const size_t size : {size_t{0}, disk::kHeaderBytes, kEntryBytes - 1, kEntryBytes + 1}) {
    store(keys);
    fs::resize_file(path_of(keys[0]), size);
    EXPECT_EQ(readable(keys), "-") << size;
    EXPECT_TRUE(lacks(keys[0])) << size;
  }
}

TEST_F(DiskTierTest, AnEntryUnderAnothersNameIsAMiss) {
  const Keys keys = prefix(1, 2);
  store(keys);
  fs::rename(path_of(keys[0]), path_of(keys[1]));
  EXPECT_EQ(readable(keys), "--");
}

TEST_F(DiskTierTest, WritingATextAgainMendsTheEntriesThatNoReaderReached) {
  const Keys keys = prefix(1, 3);
  store(keys);
  for (const DiskKey& key : keys) flip_bits(key, kEntryBytes - 1, 1);
  EXPECT_EQ(readable({keys[0]}), "-");
  store(keys);
  EXPECT_EQ(readable(keys), "+++");
}

TEST_F(DiskTierTest, AnEntryOfANewerVersionOrOfAnotherLengthIsSkippedAndLeftAlone) {
  constexpr size_t kVersionOffset = 8;
  const Keys keys = prefix(1, 2);
  store({keys[0]});
  tier->write(keys[1], Payload(kPayloadBytes + 1));
  tier->flush();
  flip_bits(keys[0], kVersionOffset, 64);
  EXPECT_EQ(readable(keys), "--");
  EXPECT_TRUE(fs::exists(path_of(keys[1])));
  restart(0);
  tier->flush();
  EXPECT_TRUE(fs::exists(path_of(keys[0])));
}

TEST_F(DiskTierTest, ARestartSweepsUnfinishedFilesAndNoOthers) {
  const fs::path root = disk::Folder(folder).path();
  tier->flush();
  for (const char* name : {"unfinished-a1b2c3", "notes.txt"}) std::ofstream(root / name) << "some bytes";
  restart(0);
  tier->flush();
  EXPECT_FALSE(fs::exists(root / "unfinished-a1b2c3"));
  EXPECT_TRUE(fs::exists(root / "notes.txt"));
}

TEST_F(DiskTierTest, AFolderThatCannotBeMadeOnlyMisses) {
  std::ofstream(folder / "file") << "some bytes";
  tier.emplace(folder / "file", 100 * kEntryBytes);
  store(prefix(1, 2));
  EXPECT_EQ(readable(prefix(1, 2)), "--");
  EXPECT_EQ(tier->stored_bytes(), 0U);
}

}  // namespace
}  // namespace tidepool

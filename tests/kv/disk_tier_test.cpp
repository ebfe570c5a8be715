#include "kv/disk/disk_tier.h"

#include <gtest/gtest.h>

#include <array>
#include <fstream>
#include <optional>

#include "kv/disk/entry_file.h"
#include "kv/disk/folder.h"
#include "kv/prefix/prefix_tree.h"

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
    for (const DiskKey& key : keys) tier->write(key, std::make_shared<Payload>(payload_of(key)));
    tier->flush();
  }

  // For each key, + if its bytes come back, and - if the read fails.
  std::string readable(const Keys& keys) {
    std::string marks;
    for (const DiskKey& key : keys) {
      Payload bytes(kPayloadBytes);
      const std::array<std::span<std::byte>, 2> parts = {std::span(bytes).first(300), std::span(bytes).subspan(300)};
      const bool intact = tier->read(key, parts);
      EXPECT_TRUE(!intact || bytes == payload_of(key));
      marks += intact ? '+' : '-';
    }
    return marks;
  }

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
    EXPECT_TRUE(tier->lacks(key));
    tier->write(key, std::make_shared<Payload>(payload_of(key)));
    EXPECT_FALSE(tier->lacks(key));
  }
  restart();
  EXPECT_EQ(readable(keys), "++++");
  EXPECT_EQ(readable(prefix(2, 1)), "-");
  EXPECT_EQ(tier->list(keys[0].name), Keys{keys[1]});
  EXPECT_EQ(tier->list(keys[1].name).size(), 2U);
  tier->flush();
  EXPECT_EQ(tier->stored_bytes(), 4 * kEntryBytes);
}

TEST_F(DiskTierTest, TwoTiersShareAFolder) {
  DiskTier other(folder, 100 * kEntryBytes);
  const Keys keys = prefix(1, 2);
  store(keys);
  EXPECT_EQ(other.list(keys[0].name), Keys{keys[1]});
  other.write(keys[1], std::make_shared<Payload>(kPayloadBytes));  // is there, and so stays as it is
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
    EXPECT_TRUE(tier->lacks(keys[0])) << offset;
  }
  for (const size_t size : {size_t{0}, disk::kHeaderBytes, kEntryBytes - 1, kEntryBytes + 1}) {
    store(keys);
    fs::resize_file(path_of(keys[0]), size);
    EXPECT_EQ(readable(keys), "-") << size;
    EXPECT_TRUE(tier->lacks(keys[0])) << size;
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
  tier->write(keys[1], std::make_shared<Payload>(kPayloadBytes + 1));
  tier->flush();
  flip_bits(keys[0], kVersionOffset, 2);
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

#include "kv/kv_group.h"

#include <array>

#include "device/testing/random_tensor.h"
#include "device/transfer.h"
#include "support/devices.h"

namespace tidepool::testing {
namespace {

constexpr int kChunks = 20;
constexpr std::array kLayers = {AttentionShape{4, 2, 64}, AttentionShape{2, 1, 128, 0, KvType::f16, KvType::q4_0}};
constexpr size_t kChunkBytes = kLayers[0].chunk_bytes() + kLayers[1].chunk_bytes();
constexpr KvConfig kPaged{
    .context = kChunks * kChunkTokens, .step_rows = 128, .pool_tokens = 512, .recall = {512, 8, 4}};

class KvCacheTest : public DeviceTest {
 protected:
  static ChunkBacking backing(KvCache& cache, int chunk) {
    const ChunkTables tables = cache.layer(0).host_tables;
    return tables.backings[tables.ids[chunk]];
  }

  static void open(KvGroup& kv, int start, int rows) { kv.open(std::array{Span{0, 0, rows, start, SpanKind::prompt}}); }

  std::vector<std::byte> read(KvCache& cache, int chunk) {
    return download(device(), backing(cache, chunk).data, kChunkBytes);
  }
};

TEST_P(KvCacheTest, ChunksGoToTheHostWhenFullAndComeBackBitForBit) {
  KvCache cache(device(), {kLayers.begin(), kLayers.end()}, kPaged);
  KvGroup kv(kPaged);
  kv.add(cache);
  Noise noise(1);
  std::vector<std::vector<std::byte>> written(kChunks, std::vector<std::byte>(kChunkBytes));
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    for (std::byte& byte : written[chunk]) byte = static_cast<std::byte>(noise.bits());
    open(kv, chunk * kChunkTokens, kChunkTokens - 1);
    device().copy(backing(cache, chunk).data, written[chunk].data(), kChunkBytes);
    kv.allocator().keep(0, (chunk + 1) * kChunkTokens - 1);
    EXPECT_EQ(backing(cache, chunk).location, Location::device);
    kv.allocator().keep(0, (chunk + 1) * kChunkTokens);
    EXPECT_NE(backing(cache, chunk).location, Location::device);
  }
  EXPECT_EQ(cache.read_stats().pages_out, uint64_t{kChunks} * 3 * kChunkPages);

  for (int chunk = kChunks - 1; chunk >= 0; --chunk) {
    EXPECT_EQ(read(cache, chunk), written[chunk]);
    kv.allocator().keep(0, chunk * kChunkTokens + 5);
    open(kv, chunk * kChunkTokens + 5, 1);
    EXPECT_EQ(backing(cache, chunk).location, Location::device);
    EXPECT_EQ(read(cache, chunk), written[chunk]);
  }
}

TEST_P(KvCacheTest, WithoutAPoolNothingLeavesTheDevice) {
  KvConfig config = kPaged;
  config.pool_tokens = 0;
  KvCache cache(device(), {kLayers.begin(), kLayers.end()}, config);
  KvGroup kv(config);
  kv.add(cache);
  for (int start = 0; start < config.context; start += config.step_rows) {
    open(kv, start, config.step_rows);
    kv.allocator().keep(0, start + config.step_rows);
  }
  for (int chunk = 0; chunk < kChunks; ++chunk) EXPECT_EQ(backing(cache, chunk).location, Location::device);
  EXPECT_EQ(cache.read_stats().pages_out, 0U);
}

TIDEPOOL_ON_ALL_DEVICES(KvCacheTest);

}  // namespace
}  // namespace tidepool::testing

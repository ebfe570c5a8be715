#include "kv/kv_group.h"

#include <array>

#include "device/testing/random_tensor.h"
#include "device/transfer.h"
#include "support/devices.h"
#include "support/forwarding_device.h"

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

// Counts bytes and calls.
class Meter final : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  Buffer allocate(size_t bytes) override {
    allocated += bytes;
    return ForwardingDevice::allocate(bytes);
  }
  void copy_strided(const StridedCopy& args) override {
    ++strided_copies;
    ForwardingDevice::copy_strided(args);
  }

  size_t allocated = 0;
  int strided_copies = 0;
};

// Each kind of index, with slots for two chunks.
std::vector<KvConfig> paging_their_index(int chunks) {
  std::vector<KvConfig> configs(4, {.context = 2 * kChunkTokens,
                                    .step_rows = 2 * kChunkTokens,
                                    .pool_tokens = kChunkTokens,
                                    .live_tokens = chunks * kChunkTokens,
                                    .running_tokens = 2 * kChunkTokens,
                                    .ranking = Ranking::index});
  configs[1].ranking = Ranking::summaries;
  configs[2].prefill.mode = Prefill::sparse;
  configs[3].max_index_bytes = 2 * chunk_index_bytes(kLayers[0]);
  return configs;
}

TEST_P(KvCacheTest, CachedChunksTakeNoDeviceMemory) {
  for (const KvConfig& config : paging_their_index(1000)) {
    KvConfig uncached = config;
    uncached.live_tokens = config.running_tokens;
    MemoryUse planned;
    KvCache::add_memory(kLayers, uncached, planned);
    Meter meter(open_device(GetParam().options));
    const KvCache cache(meter, {kLayers.begin(), kLayers.end()}, config);
    EXPECT_EQ(meter.allocated, planned.device_bytes());
  }
}

// No byte has the bit that could make a scale infinite.
void scribble(const ChunkBytes& chunk, Noise& noise) {
  for (const ChunkBytes::Part& part : chunk.parts) {
    std::vector<std::byte> bytes(part.bytes.size());
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(noise.bits() & 0xbf);
    part.device->copy(part.bytes.data(), bytes.data(), bytes.size());
  }
}

std::vector<std::byte> all_of(ChunkBytes chunk) {
  for (ChunkBytes::Part& part : chunk.parts) part.codes_of.reset();
  return chunk.pack();
}

// A GPU adds in another order, which may tip a sign of the centre, and with it many of that head's codes.
TEST_P(KvCacheTest, AChunkFromTheDiskGetsTheIndexThatItHad) {
  if (on_gpu()) GTEST_SKIP() << "only the CPU makes the very same codes";
  for (const KvConfig& config : paging_their_index(4)) {
    KvCache cache(device(), {kLayers.begin(), kLayers.end()}, config);
    KvGroup kv(config);
    kv.add(cache);
    open(kv, 0, kChunkTokens);
    Noise noise(1);
    scribble(kv.bytes_of(0), noise);
    kv.allocator().keep(0, kChunkTokens);
    const std::vector<std::byte> packed = kv.bytes_of(0).pack();
    const ChunkBytes loaded = kv.bytes_of(kv.allocator().create_retained());
    ASSERT_TRUE(loaded.takes(packed.size()));
    EXPECT_FALSE(loaded.takes(packed.size() + 1));
    loaded.unpack(packed);
    EXPECT_EQ(all_of(loaded), all_of(kv.bytes_of(0)));
  }
}

TEST_P(KvCacheTest, AnIndexLeavesItsSlotAndComesBackBitForBit) {
  const std::vector layers = {kLayers[0], kLayers[0], kLayers[0], kLayers[1]};
  for (const KvConfig& config : paging_their_index(4)) {
    Meter meter(open_device(GetParam().options));
    KvCache cache(meter, layers, config);
    KvGroup kv(config);
    kv.add(cache);
    ChunkAllocator& allocator = kv.allocator();
    Noise noise(1);
    std::vector<std::vector<std::byte>> written;
    for (int chunk = 0; chunk < 4; ++chunk) {
      if (chunk % 2 == 0) allocator.keep(0, 0);
      open(kv, chunk % 2 * kChunkTokens, kChunkTokens);
      scribble(kv.bytes_of(chunk), noise);
      allocator.retain(chunk);
      written.push_back(all_of(kv.bytes_of(chunk)));
    }
    EXPECT_FALSE(allocator.find(0).slot);
    EXPECT_EQ(all_of(kv.bytes_of(0)), written[0]);

    // Reopening a chunk moves its keys and values, and leaves its slot as it was loaded.
    allocator.keep(0, 0);
    allocator.attach(0, std::array{1, 0});
    meter.strided_copies = 0;
    for (const int chunk : {1, 0}) {
      allocator.release(chunk);
      open(kv, (1 - chunk) * kChunkTokens, 1);
      EXPECT_EQ(all_of(kv.bytes_of(chunk)), written[chunk]);
    }
    const bool usual = config.ranking == Ranking::index && config.max_index_bytes == SIZE_MAX;
    const int kinds = config.prefill.approximate() ? 4 : 2;
    EXPECT_TRUE(!usual || meter.strided_copies <= 2 * kinds) << "alike layers go together";
  }
}

TIDEPOOL_ON_ALL_DEVICES(KvCacheTest);

}  // namespace
}  // namespace tidepool::testing

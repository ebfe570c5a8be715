#include <gtest/gtest.h>

#include <array>

#include "device/backend.h"
#include "kv/kv_group.h"
#include "support/forwarding_device.h"

namespace tidepool::testing {
namespace {

// It can pin one slab. Copies are left out, since the test needs no bytes.
class PinsOneSlab final : public ForwardingDevice {
 public:
  PinsOneSlab() : ForwardingDevice(open_device({.threads = 1})) {}

  Buffer allocate_host(size_t bytes) override {
    const auto memory = std::make_shared<Buffer>(ForwardingDevice::allocate_host(bytes));
    return {memory->data(), bytes, bytes > kLastSlabBytes ? Location::pinned : Location::pageable,
            [memory](void* /*data*/) {}};
  }
  void copy(void* /*to*/, const void* /*from*/, size_t /*bytes*/) override {}

  static constexpr size_t kLastSlabBytes = size_t{64} << 20;
};

TEST(PageableChunks, StopReplaysOnlyOfTheStepsThatReadThem) {
  constexpr AttentionShape kEightMibAChunk{
      .heads = 64, .kv_heads = 64, .head_size = 512, .key_type = KvType::f16, .value_type = KvType::f16};
  constexpr int kChunksInASlab = 16;
  constexpr int kTokens = (kChunksInASlab + 8) * kChunkTokens;
  const KvConfig config{.context = kTokens,
                        .sequences = 2,
                        .step_rows = kChunkTokens,
                        .pool_tokens = kChunkTokens,
                        .live_tokens = kTokens};
  PinsOneSlab device;
  KvCache cache(device, {kEightMibAChunk}, config);
  KvGroup kv(config);
  kv.add(cache);
  const auto fill = [&](int sequence, int chunks) {
    for (int start = 0; start < chunks * kChunkTokens; start += kChunkTokens) {
      kv.open(std::array{Span{.sequence = sequence, .rows = kChunkTokens, .start = start}});
      kv.allocator().keep(sequence, start + kChunkTokens);
    }
    return Span{.sequence = sequence, .rows = 1, .start = chunks * kChunkTokens, .kind = SpanKind::reply};
  };
  const Span pinned = fill(0, kChunksInASlab - 1);
  const Span pageable = fill(1, 2);

  EXPECT_FALSE(cache.begin_step(std::array{pinned, pageable}));
  EXPECT_TRUE(cache.layer(0).pageable);
  EXPECT_TRUE(cache.begin_step(std::array{pinned}));
  EXPECT_FALSE(cache.layer(0).pageable);
}

}  // namespace
}  // namespace tidepool::testing

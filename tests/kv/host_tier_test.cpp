#include "kv/store/host_tier.h"

#include <gtest/gtest.h>

#include <future>
#include <new>
#include <thread>

#include "device/backend.h"
#include "support/scarce_host.h"

namespace tidepool::testing {
namespace {

constexpr size_t kTinyChunkBytes = 256;
constexpr int kSlabChunks = 4;

class HostTierTest : public ::testing::Test {
 protected:
  ScarceHost device_{open_device({.threads = 1}), 0};
  HostTier tier_{device_, 3 * kSlabChunks, kTinyChunkBytes, kSlabChunks* kTinyChunkBytes};
};

TEST_F(HostTierTest, AFailureInTheBackgroundIsTriedAgainWhenItsSlabIsNeeded) {
  while (device_.refusals == 0) std::this_thread::yield();
  device_.allocations_left = 100;
  EXPECT_GE(tier_.reserve(2 * kSlabChunks), 2 * kSlabChunks);
}

TEST_F(HostTierTest, ALastingFailureIsReportedAndSpoilsNothing) {
  EXPECT_EQ(tier_.reserve(1), 0);
  EXPECT_THROW(tier_.backing(0), std::bad_alloc);
  device_.allocations_left = 100;
  const std::byte* first = tier_.backing(0).data;
  EXPECT_EQ(tier_.reserve(3 * kSlabChunks), 3 * kSlabChunks);
  EXPECT_EQ(tier_.backing(1).data, first + kTinyChunkBytes);
}

class SlowHost : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  Buffer allocate_host(size_t bytes) override {
    pinned.wait();
    return ForwardingDevice::allocate_host(bytes);
  }

  std::shared_future<void> pinned;
};

TEST(HostTier, SaysWithoutWaitingWhetherItsSlabsHaveCome) {
  SlowHost device(open_device({.threads = 1}));
  std::promise<void> pinning;
  device.pinned = pinning.get_future();
  HostTier tier(device, 3 * kSlabChunks, kTinyChunkBytes, kSlabChunks * kTinyChunkBytes);
  const Wakeup wakeup;
  EXPECT_TRUE(tier.prepare(0, wakeup));
  EXPECT_FALSE(tier.prepare(1, wakeup));
  pinning.set_value();
  while (!tier.prepare(3 * kSlabChunks, wakeup)) wakeup.wait();
  EXPECT_EQ(tier.reserve(3 * kSlabChunks), 3 * kSlabChunks);
}

}  // namespace
}  // namespace tidepool::testing

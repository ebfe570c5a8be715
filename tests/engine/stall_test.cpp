#include <gtest/gtest.h>

#include <mutex>
#include <thread>

#include "engine/engine_rig.h"
#include "support/forwarding_device.h"

namespace tidepool::testing {
namespace {

// While the gate is locked, other threads than the engine's can neither copy for the disk nor pin memory.
class GatedDevice final : public ForwardingDevice {
 public:
  GatedDevice(const DeviceOptions& options, std::mutex& gate) : ForwardingDevice(open_device(options)), gate_(gate) {}

  void copy_aside(void* to, const void* from, size_t bytes) override {
    ASSERT_NE(std::this_thread::get_id(), engine_thread_);
    const std::lock_guard lock(gate_);
    ForwardingDevice::copy_aside(to, from, bytes);
  }

  Buffer allocate_host(size_t bytes) override {
    if (std::this_thread::get_id() != engine_thread_) const std::lock_guard lock(gate_);
    return ForwardingDevice::allocate_host(bytes);
  }

 private:
  std::mutex& gate_;
  std::thread::id engine_thread_ = std::this_thread::get_id();
};

class Stalls : public EngineSuite {
 protected:
  Stalls() {
    open = [this](const DeviceOptions& options) { return std::make_unique<GatedDevice>(options, gate); };
  }

  // Expects that the locked gate holds up this request, and not a brief one that needs no further chunk.
  Heard hold_up(Engine& gated, const Request& asked) {
    const auto brief = submit(gated, request(text(5, asked.prompt.size()), 50));
    while (gated.status().requests.at(0).reply_tokens < 2) step_or_sleep(gated);
    const auto held_up = submit(gated, asked);
    while (!brief->reply) step_or_sleep(gated);
    while (gated.step()) {
    }
    EXPECT_FALSE(held_up->reply);
    gate.unlock();
    drain(gated);
    return *held_up;
  }

  std::mutex gate;
};

// The first text fills memory, and the second needs its place.
TEST_P(Stalls, OfTheDiskHoldUpOnlyTheJobsThatNeedIt) {
  use_disk();
  settings.live_tokens = settings.context;
  Engine gated = engine();
  Request first = request(text(1700, 1), 2);
  first.stable_tokens = 1664;
  gate.lock();
  ask(gated, first);
  EXPECT_EQ(hold_up(gated, request(text(900, 2), 2)).reply->tokens.size(), 2U);

  gate.lock();
  gated.clear_cache();
  gate.unlock();
  gated.await_disk();
  gate.lock();
  const Heard loaded = hold_up(gated, first);
  EXPECT_GE(loaded.reply->cached_tokens, 1664);
  expect_as_if_cold(loaded, first);
}

// Weighing takes the room of the whole prompt, of which the unwritten text holds a part.
TEST_P(Stalls, OfTheDiskHoldUpOnlyTheJobThatWouldWeighMovedText) {
  if (recurrent()) GTEST_SKIP() << "recurrent state cannot be moved";
  use_disk();
  settings.live_tokens = settings.context;
  settings.cache.reuse.recompute = Recompute::cacheblend;
  Engine gated = engine();
  gate.lock();
  ask(gated, request(text(600, 1), 1));
  ask(gated, request(text(700, 2), 1));
  EXPECT_GT(hold_up(gated, request(joined({text(37, 3), text(700, 2), text(300, 4)}), 2)).reply->moved_tokens, 0);
}

// A slab holds one state or one chunk.
TEST_P(Stalls, OfPinningHoldUpOnlyTheJobsThatNeedMoreMemory) {
  if (!GetParam().paged && !recurrent()) GTEST_SKIP() << "nothing lies in host memory";
  change_plan = [](Plan& plan) { plan.limits.kv.slab_bytes = 1; };
  Engine gated = engine();
  ask(gated, request(text(5, 1), 1));
  gated.clear_cache();
  gate.lock();
  Request lengthy = request(text(2000, 2), 2);
  lengthy.borders = {300, 600, 900, 1200, 1500, 1800};
  const Heard heard = hold_up(gated, lengthy);
  change_plan = {};
  expect_as_if_cold(heard, lengthy);
}

INSTANTIATE_TEST_SUITE_P(, Stalls, engine_cases(), ::testing::PrintToStringParamName());

}  // namespace
}  // namespace tidepool::testing

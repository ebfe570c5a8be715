#include "engine/planner.h"

#include <gmock/gmock.h>

#include "base/error.h"

namespace tidepool {
namespace {

using ::testing::HasSubstr;

constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kGiB = size_t{1} << 30;
constexpr int kWindow = 262144;
constexpr DeviceOptions kGpu{.kind = DeviceKind::cuda};

// The attention layers of Qwen3.6-27B. Planning reads no weights, so there are none.
Model attention_of_27b(KvType type) {
  const auto linear = [](int rows, int columns) { return Linear{{{{TensorType::q4_k, rows, columns}}}}; };
  Model model{.hidden = 5120,
              .vocabulary = 1024,
              .trained_context = kWindow,
              .embedding = linear(1024, 5120),
              .head = linear(1024, 5120)};
  for (int i = 0; i < 16; ++i) {
    model.layers.push_back({.mixer_in = linear(14336, 5120),
                            .mixer = AttentionMixer{.shape = {24, 4, 256, 0, type, type}, .gated = true},
                            .mixer_out = linear(5120, 6144),
                            .gate_up = linear(17408, 5120),
                            .down = linear(5120, 17408)});
  }
  return model;
}

Settings with_pool(int tokens) { return {.pool = {PoolRequest::Kind::tokens, tokens}}; }

Plan plan(const Settings& settings, const Resources& resources = {{{{}, 64 * kGiB}}, 32 * kGiB},
          KvType type = KvType::q8_0) {
  return make_plan(attention_of_27b(type), settings, resources);
}

std::string refusal(const Settings& settings, const Resources& resources) {
  try {
    plan(settings, resources);
  } catch (const Error& error) {
    return error.what();
  }
  return "accepted";
}

int suggested(const std::string& message, const std::string& flag) {
  return std::stoi(message.substr(message.find(flag) + flag.size()));
}

TEST(Planner, CountsThePoolTheIndexAndTheHost) {
  const MemoryUse memory = plan(with_pool(4096)).memory;
  EXPECT_EQ(memory.pool_bytes, 136 * kMiB);
  EXPECT_EQ(memory.index_bytes / kMiB, 516U);  // a bit for each key dimension, and the tables
  EXPECT_EQ(memory.host_bytes, 8704 * kMiB);
  EXPECT_EQ(plan(with_pool(4096), {{{{}, 64 * kGiB}}, 32 * kGiB}, KvType::q4_0).memory.pool_bytes, 72 * kMiB);
}

TEST(Planner, RoundsThePoolAndDerivesRecallFromIt) {
  EXPECT_EQ(plan(with_pool(1)).pool_tokens(), 512);
  EXPECT_EQ(plan(with_pool(1025)).pool_tokens(), 1280);
  EXPECT_FALSE(plan(with_pool(1 << 20)).limits.kv.paged());
  EXPECT_EQ(plan({.pool = {PoolRequest::Kind::automatic}}).pool_tokens(), 16384);

  EXPECT_EQ(plan(with_pool(4096)).limits.kv.budget(), 2048);
  EXPECT_EQ(plan(with_pool(4096)).limits.kv.recall.dense, 4096);
  EXPECT_EQ(plan(with_pool(65536)).limits.kv.budget(), 8192);
}

TEST(Planner, KeepsWhatTheIndexCapLeavesOutOnTheHost) {
  Settings settings = with_pool(4096);
  settings.index_memory = 160 * kMiB;
  const MemoryUse memory = plan(settings, {{{{}, 64 * kGiB}}, 32 * kGiB}, KvType::q4_0).memory;
  EXPECT_EQ((memory.pool_bytes + memory.index_bytes) / kMiB, 72U + 160 + 4);
  EXPECT_EQ(memory.host_bytes, (4608 + 512 - 160) * kMiB);
}

TEST(Planner, SharesThePoolOnlyIfToldHowManyRunAndKeepsLiveTokensWithinTheHost) {
  Settings settings = with_pool(16384);
  settings.default_parallel = 4;
  const Plan serving = plan(settings, {{{{}, 64 * kGiB}}, 20 * kGiB});
  EXPECT_EQ(serving.limits.kv.recall.dense, 16384);
  EXPECT_GT(serving.live_tokens(), 2 * kWindow);
  EXPECT_LE(serving.memory.host_bytes, 20 * kGiB);
  settings.parallel = 4;
  EXPECT_EQ(plan(settings).limits.kv.recall.dense, 4096);
}

TEST(Planner, OnlyHeadNeedsTheIndex) {
  for (const Policy policy : {Policy::lru, Policy::exact}) {
    Settings settings = with_pool(4096);
    settings.policy = policy;
    EXPECT_LT(plan(settings).memory.index_bytes, 5 * kMiB);
    EXPECT_EQ(plan(settings).limits.kv.partial(), policy == Policy::lru);
  }
}

TEST(Planner, ShrinksADefaultWindowButRefusesAnExplicitOneWithOneThatFits) {
  const Resources small_host{{{{}, 64 * kGiB}}, kGiB};
  Settings settings = with_pool(4096);
  EXPECT_EQ(plan(settings, small_host).limits.kv.context,
            30720 - 4096);  // 34 KiB a token; on the CPU the pool counts too

  settings.context = kWindow;
  const std::string message = refusal(settings, small_host);
  EXPECT_THAT(message, HasSubstr("--host-memory"));
  EXPECT_EQ(suggested(message, "--max-ctx"), 30720 - 4096);
}

TEST(Planner, RefusesABudgetThatThePoolCannotHold) {
  Settings settings = with_pool(1024);
  settings.budget = 2048;
  EXPECT_THAT(refusal(settings, {{{{}, 64 * kGiB}}, 32 * kGiB}), HasSubstr("--kvflash 2048"));
}

TEST(Planner, FillsAGpuAndNamesThePoolThatFits) {
  if (!has_cuda_back_end()) GTEST_SKIP() << "built without CUDA";
  const Resources gpu{{{kGpu, 8 * kGiB}}, 32 * kGiB};
  const Plan largest = plan({}, gpu);
  EXPECT_EQ(largest.limits.kv.context, kWindow);
  EXPECT_TRUE(largest.limits.kv.paged());
  EXPECT_LE(largest.memory.device_bytes(), 8 * kGiB);
  EXPECT_GT(largest.memory.device_bytes(), 8 * kGiB - 16 * kMiB);

  const int pool = suggested(refusal({.context = kWindow, .pool = {PoolRequest::Kind::off}}, gpu), "--kvflash");
  EXPECT_EQ(plan(with_pool(pool), gpu).limits.kv.context, kWindow);
  EXPECT_THAT(refusal({}, {{{kGpu, kGiB}}, 32 * kGiB}), HasSubstr("smaller model"));
}

TEST(Planner, PrefersShorterStepsToPaging) {
  if (!has_cuda_back_end()) GTEST_SKIP() << "built without CUDA";
  Resources gpu{{{kGpu, 64 * kGiB}}, 32 * kGiB};
  gpu.rooms[0].bytes = plan({}, gpu).memory.device_bytes() - 1;
  EXPECT_FALSE(plan({}, gpu).limits.kv.paged());
  EXPECT_EQ(plan({}, gpu).limits.kv.step_rows, 2048);
  EXPECT_THAT(refusal({.context = kWindow, .step_tokens = 4096, .pool = {PoolRequest::Kind::off}}, gpu),
              HasSubstr("--step-tokens 3840"));
}

TEST(Planner, DividesLayersByTheGivenSharesOrByMemory) {
  if (!has_cuda_back_end()) GTEST_SKIP() << "built without CUDA";
  const Resources two{{{kGpu, 24 * kGiB}, {{DeviceKind::cuda, 1}, 8 * kGiB}}, 32 * kGiB};
  Settings settings{.split = {{{DeviceKind::cuda, 0}, {DeviceKind::cuda, 1}}}};
  EXPECT_EQ(plan(settings, two).parts[0].layers.end, 12);
  settings.split.shares = {1, 3};
  const Plan skewed = plan(settings, two);
  EXPECT_EQ(skewed.parts[0].layers.end, 4);
  EXPECT_TRUE(skewed.limits.kv.paged());
  EXPECT_LE(skewed.parts[1].memory.device_bytes(), 8 * kGiB);
  EXPECT_THAT(refusal(settings, {{two.rooms[0], {two.rooms[1].device, kGiB}}, 32 * kGiB}), HasSubstr("on cuda:1"));
  settings.split.shares = {1};
  EXPECT_THAT(refusal(settings, two), HasSubstr("1 shares for 2 devices"));
}

TEST(Planner, GivesTheCpuOnlyTheLayersThatAGpuCannotHold) {
  if (!has_cuda_back_end()) GTEST_SKIP() << "built without CUDA";
  const Resources machine{{{kGpu, 2 * kGiB}, {{}, 64 * kGiB}}, 32 * kGiB};
  Settings settings{.split = {{{DeviceKind::cuda}, {DeviceKind::cpu}}}, .context = 32768};
  const Plan found = plan(settings, machine);
  const auto on_card = static_cast<float>(found.parts[0].layers.end);
  EXPECT_LE(found.parts[0].memory.device_bytes(), 2 * kGiB);
  settings.split.shares = {on_card + 1, 15 - on_card};
  EXPECT_THAT(refusal(settings, machine), HasSubstr("on cuda:0"));
}

}  // namespace
}  // namespace tidepool

#include "plan/planner.h"

#include <gmock/gmock.h>

#include <cmath>

#include "base/error.h"
#include "plan/step_cost.h"
#include "plan/tuning.h"
#include "support/cuda.h"

namespace tidepool {
namespace {

using testing::built_with_cuda;
using testing::cuda_device;
using ::testing::HasSubstr;

constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kGiB = size_t{1} << 30;
constexpr int kContext = 262144;
const DeviceOptions kGpu{.name = cuda_device()};

// The attention layers of Qwen3.6-27B. Planning reads no weights, so there are none.
Model attention_of_27b(KvType type) {
  const auto linear = [](int rows, int columns) { return Linear{{{{TensorType::q4_k, rows, columns}}}}; };
  Model model{.hidden = 5120,
              .vocabulary = 1024,
              .trained_context = kContext,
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
  EXPECT_EQ(memory.index_bytes / kMiB, 564U + 4);  // 2,256 bytes for each KV head's chunk, and the tables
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

TEST(Planner, OnlyTheDefaultBudgetGrows) {
  const Model model = attention_of_27b(KvType::q8_0);
  const auto budget_at_128k = [&](const Settings& settings) {
    return make_plan(model, settings, {{{{}, 64 * kGiB}}, 32 * kGiB}).limits.kv.budget_at(128 << 10);
  };
  Settings settings = with_pool(4096);
  EXPECT_EQ(budget_at_128k(settings), 16384);
  settings.policy = Policy::lru;
  EXPECT_EQ(budget_at_128k(settings), 4096);
  settings.policy = Policy::head;
  settings.budget = 2048;
  EXPECT_EQ(budget_at_128k(settings), 2048);
}

TEST(Planner, KeepsWhatTheIndexCapLeavesOutOnTheHost) {
  Settings settings = with_pool(4096);
  settings.index_memory = 141 * kMiB;  // four layers of the sixteen
  const MemoryUse memory = plan(settings, {{{{}, 64 * kGiB}}, 32 * kGiB}, KvType::q4_0).memory;
  EXPECT_EQ((memory.pool_bytes + memory.index_bytes) / kMiB, 72U + 141 + 4);
  EXPECT_EQ(memory.host_bytes, (4608 + 564 - 141) * kMiB);
}

TEST(Planner, GivesEachRequestTheWholePoolAndKeepsLiveTokensWithinTheHost) {
  Settings settings = with_pool(16384);
  settings.default_parallel = 4;
  const Plan serving = plan(settings, {{{{}, 64 * kGiB}}, 20 * kGiB});
  EXPECT_EQ(serving.limits.kv.recall.dense, 16384);
  EXPECT_GT(serving.live_tokens(), 2 * kContext);
  EXPECT_LE(serving.memory.host_bytes, 20 * kGiB);
  settings.parallel = 4;
  EXPECT_EQ(plan(settings).limits.kv.recall, serving.limits.kv.recall);
}

TEST(Planner, CachedTextTakesHostMemoryOnly) {
  Settings settings = with_pool(4096);
  settings.parallel = 1;
  const MemoryUse alone = plan(settings).memory;
  settings.default_parallel = 4;
  const size_t ten_contexts = 10 * (8704 + 564) * kMiB;  // of keys and values, and of codes
  const Plan serving = plan(settings, {{{{}, 256 * kGiB}}, ten_contexts + alone.pool_bytes});
  EXPECT_EQ(serving.running_tokens(), kContext);
  EXPECT_EQ(serving.memory.device_bytes(), alone.device_bytes());
  EXPECT_EQ(serving.live_tokens(), 10 * kContext);
  EXPECT_EQ(serving.memory.host_bytes, ten_contexts);
}

TEST(Planner, AStepCostsMoreBusTimeWhenItsLayersAreStreamed) {
  const Model model = attention_of_27b(KvType::q8_0);
  Plan paged = plan(with_pool(4096));
  const size_t weights_in_tokens = weight_bytes_per_step(model) / (34 << 10);
  EXPECT_EQ(step_cost_in_tokens(model, paged), weights_in_tokens / 32);
  paged.limits.offload.streamed = 16;
  EXPECT_EQ(step_cost_in_tokens(model, paged), weights_in_tokens);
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

  settings.context = kContext;
  const std::string message = refusal(settings, small_host);
  EXPECT_THAT(message, HasSubstr("--host-memory"));
  EXPECT_EQ(suggested(message, "--max-ctx"), 30720 - 4096);
}

// Otherwise attention that is spread evenly would lose weight to the first and the newest tokens.
TEST(Planner, DrawnPagesCanStandForSixteenTimesAUsualBudget) {
  for (const int pool : {4096, 8192, 65536}) {
    const KvConfig kv = plan(with_pool(pool)).limits.kv;
    EXPECT_GE(std::exp(kv.recall.max_log_weight) * kv.recall.ranked_pages * kPageTokens, 16 * kv.budget()) << pool;
  }
}

TEST(Planner, FillsAGpuAndNamesThePoolThatFits) {
  if (!built_with_cuda()) GTEST_SKIP() << "built without CUDA";
  const Resources gpu{{{kGpu, 8 * kGiB}}, 32 * kGiB};
  const Plan largest = plan({}, gpu);
  EXPECT_EQ(largest.limits.kv.context, kContext);
  EXPECT_TRUE(largest.limits.kv.paged());
  EXPECT_LE(largest.memory.device_bytes(), 8 * kGiB);
  EXPECT_GT(largest.memory.device_bytes(), 8 * kGiB - 16 * kMiB);

  const int pool = suggested(refusal({.context = kContext, .pool = {PoolRequest::Kind::off}}, gpu), "--kvflash");
  EXPECT_EQ(plan(with_pool(pool), gpu).limits.kv.context, kContext);
  EXPECT_THAT(refusal({}, {{{kGpu, 256 * kMiB}}, 32 * kGiB}), HasSubstr("smaller model"));
}

TEST(Planner, StreamsOnlyTheLayersThatAGpuCannotHold) {
  if (!built_with_cuda()) GTEST_SKIP() << "built without CUDA";
  EXPECT_FALSE(plan({}, {{{kGpu, 3 * kGiB}}, 32 * kGiB}).limits.offload.any());
  Resources small{{{kGpu, 2 * kGiB}}, 32 * kGiB};
  const Plan found = plan({}, small);
  constexpr size_t kLayerBytes = (14336 + 6144 + 2 * 17408) * size_t{5120} / 256 * 144;
  EXPECT_LE(found.memory.device_bytes(), 2 * kGiB);
  EXPECT_GT(found.memory.device_bytes(), 2 * kGiB - kLayerBytes);
  EXPECT_EQ(found.memory.host_weights_bytes / kLayerBytes, found.limits.offload.streamed);
  EXPECT_LE(found.memory.index_bytes, 2 * kGiB / 16);
  EXPECT_EQ(plan({.context = kContext}, small).limits.kv.context, kContext);

  EXPECT_THAT(plan({.keep_first = 1, .keep_last = 2}, small).limits.offload.streamed_layers(),
              ::testing::ElementsAre(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13));
  EXPECT_THAT(refusal({.keep_first = 10}, small), HasSubstr("--keep-first-k"));
  small.uncapped_host_bytes = 256 * kMiB;
  EXPECT_THAT(refusal({}, small), HasSubstr("smaller model"));
}

TEST(Planner, KeepsTheWindowAndLeavesExpertsOnTheHost) {
  if (!built_with_cuda()) GTEST_SKIP() << "built without CUDA";
  Model model = attention_of_27b(KvType::q8_0);
  const TensorView up{TensorType::q4_k, 512, 5120};
  const ExpertSource expert{{{up, up}, true}, {{{TensorType::q4_k, 5120, 512}}}};
  for (Layer& layer : model.layers) {
    layer.gate_up = {};
    layer.down = {};
    layer.mixture = {{{{{TensorType::f32, 256, 5120}}}}, {{{256, 8}, std::vector(256, expert)}}};
  }
  const Plan found = make_plan(model, {}, {{{kGpu, 12 * kGiB}}, 32 * kGiB});
  EXPECT_EQ(found.limits.kv.context, kContext);
  EXPECT_EQ(found.limits.offload.streamed, 0);
  EXPECT_EQ(found.memory.host_weights_bytes, size_t{16} * 256 * expert.bytes());
  EXPECT_LE(found.memory.device_bytes(), 12 * kGiB);
  EXPECT_GT(found.memory.device_bytes(), 12 * kGiB - 16 * expert.bytes());
  EXPECT_NEAR(found.memory.pool_bytes, 384 * kMiB, 16 * kMiB);
  EXPECT_GT(found.limits.kv.budget(), 4096);
  EXPECT_FALSE(make_plan(model, {}, {{{kGpu, 24 * kGiB}}, 32 * kGiB}).limits.offload.any());
}

TEST(Planner, DraftsByDefaultWhereThatCostsNeitherContextNorBudget) {
  if (!built_with_cuda()) GTEST_SKIP() << "built without CUDA";
  for (size_t bytes = 3800 * kMiB; bytes < 6 * kGiB; bytes += 50 * kMiB) {
    const Resources gpu{{{kGpu, bytes}}, 32 * kGiB};
    const KvConfig plain = plan({.draft = {.source = "off"}}, gpu).limits.kv;
    const Plan usual = plan({}, gpu);
    EXPECT_EQ(usual.draft.width, 31);
    EXPECT_LE(usual.memory.device_bytes(), bytes);
    EXPECT_EQ(usual.limits.kv.context, plain.context);
    EXPECT_GE(usual.limits.kv.budget(), plain.budget());
    EXPECT_GE(3 * usual.limits.kv.recall.dense, 2 * plain.recall.dense);
  }
  Resources tight{{{kGpu, 64 * kGiB}}, 32 * kGiB};
  tight.rooms[0].bytes = plan({.step_tokens = 1024, .draft = {.source = "off"}}, tight).memory.device_bytes();
  EXPECT_EQ(plan({.step_tokens = 1024}, tight).draft.width, 0) << "they would make it page";
}

TEST(Planner, PrefersShorterStepsToPaging) {
  if (!built_with_cuda()) GTEST_SKIP() << "built without CUDA";
  Resources gpu{{{kGpu, 64 * kGiB}}, 32 * kGiB};
  gpu.rooms[0].bytes = plan({.draft = {.source = "off"}}, gpu).memory.device_bytes() - 1;
  EXPECT_FALSE(plan({}, gpu).limits.kv.paged());
  EXPECT_EQ(plan({}, gpu).limits.kv.step_rows, 2048);
  EXPECT_THAT(refusal({.context = kContext, .step_tokens = 4096, .pool = {PoolRequest::Kind::off}}, gpu),
              HasSubstr("--step-tokens 3840"));
}

TEST(Planner, DividesLayersByTheGivenSharesOrByMemory) {
  if (!built_with_cuda()) GTEST_SKIP() << "built without CUDA";
  const Resources two{{{kGpu, 24 * kGiB}, {{cuda_device(1)}, 8 * kGiB}}, 32 * kGiB};
  Settings settings{.split = {{cuda_device(0), cuda_device(1)}}};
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
  if (!built_with_cuda()) GTEST_SKIP() << "built without CUDA";
  const Resources machine{{{kGpu, 2 * kGiB}, {{}, 64 * kGiB}}, 32 * kGiB};
  Settings settings{.split = {{cuda_device(), DeviceName()}}, .context = 32768};
  const Plan found = plan(settings, machine);
  const auto on_card = static_cast<float>(found.parts[0].layers.end);
  EXPECT_LE(found.parts[0].memory.device_bytes(), 2 * kGiB);
  settings.split.shares = {on_card + 1, 15 - on_card};
  EXPECT_THAT(refusal(settings, machine), HasSubstr("on cuda:0"));
}

// A card that is never there, on which matrices are as large as in their file. So these plans need no build with CUDA.
class PaperBackend final : public Backend {
 public:
  PaperBackend() : Backend({.name = "paper", .noun = "GPU", .id = 99, .own_memory = true, .prefill_rows = 256}) {}

  int device_count() const override { return 0; }
  DeviceMemory read_memory(int /*ordinal*/) const override { return {}; }
  std::unique_ptr<Device> open(const DeviceOptions& /*options*/) const override { fail("it is on paper"); }
  size_t matrix_bytes(const MatrixSource& source) const override { return source.bytes(); }
  size_t workspace_bytes(const DeviceOptions& /*options*/, const OpLimits& /*limits*/) const override { return 0; }
};

const PaperBackend kPaperBackend;

Resources paper_card(size_t bytes) { return {{{{.name = {.backend = "paper"}}, bytes}}, 32 * kGiB, 64 * kGiB}; }

TEST(Planner, StreamsNoLayersForAnUnpagedContextThatNobodyAskedFor) {
  const Resources card = paper_card(2 * kGiB);
  Settings settings{.pool = {PoolRequest::Kind::off}};
  const Plan modest = plan(settings, card);
  EXPECT_FALSE(modest.limits.kv.paged());
  EXPECT_LE(modest.limits.offload.streamed, plan({}, card).limits.offload.streamed);

  settings.context = 32768;
  const Plan asked = plan(settings, card);
  EXPECT_EQ(asked.limits.kv.context, 32768);
  EXPECT_GT(asked.limits.offload.streamed, modest.limits.offload.streamed);
}

TEST(Planner, LetsFourConversationsOfTheDenseLengthRunAtOnce) {
  const Plan found = plan({.default_parallel = 4}, paper_card(7 * kGiB));
  EXPECT_GT(4 * found.limits.kv.recall.dense, kContext);
  EXPECT_GE(found.running_tokens(), 4 * found.limits.kv.recall.dense);
}

TEST(Planner, ChoosesThePrecisionOfProductsByTheFilesOwn) {
  const auto precision = [](TensorType type, const Settings& settings = {}) {
    Model model = attention_of_27b(KvType::q8_0);
    for (Layer& layer : model.layers) layer.gate_up.source.parts[0].type = layer.down.source.parts[0].type = type;
    return make_plan(model, settings, paper_card(24 * kGiB)).device.precision;
  };
  EXPECT_EQ(precision(TensorType::q4_k), Precision::int8);
  EXPECT_EQ(precision(TensorType::q6_k), Precision::f16);
  EXPECT_EQ(precision(TensorType::q4_k, {.precision = Precision::f16}), Precision::f16);
  EXPECT_EQ(precision(TensorType::bf16, {.precision = Precision::int8}), Precision::int8);
}

class Tuning : public ::testing::Test {
 protected:
  static constexpr Rates kSlowBus{.gpu = 400e9, .bus = 12e9, .cpu = 60e9, .cpu_and_bus = 70e9};
  static constexpr Rates kEvenMatch{.gpu = 4000e9, .bus = 55e9, .cpu = 55e9, .cpu_and_bus = 110e9};
  static constexpr Rates kSlowMemory{.gpu = 400e9, .bus = 25e9, .cpu = 25e9, .cpu_and_bus = 26e9};

  Plan tuned(const Rates& rates, const Settings& settings = {}) const {
    return tune(make_plan(model_, settings, card_), model_, settings, card_, rates);
  }
  double seconds(const Plan& found) const { return expected_step_seconds(model_, found).most; }

  static Model with_gated_blocks(Model model) {
    const TensorView half{TensorType::q4_k, 17408, 5120};
    for (Layer& layer : model.layers) layer.gate_up.source = {.parts = {half, half}, .gated = true};
    return model;
  }

  const Model model_ = with_gated_blocks(attention_of_27b(KvType::q8_0));
  Resources card_ = paper_card(2 * kGiB);
};

TEST_F(Tuning, SharesStreamedLayersBetweenTheBusAndTheCpuByTheirRates) {
  const Offload slow_bus = tuned(kSlowBus).limits.offload;
  EXPECT_GT(slow_bus.streamed, 2);
  EXPECT_EQ(slow_bus.cpu_blocks, slow_bus.streamed);
  EXPECT_GT(tuned(kEvenMatch).limits.offload.cpu_blocks, 0);
  EXPECT_LT(tuned(kEvenMatch).limits.offload.cpu_blocks, slow_bus.streamed);
  EXPECT_EQ(tuned(kSlowMemory).limits.offload.cpu_blocks, 0);

  const Plan streaming = tuned(kSlowBus, {.cpu_blocks = 0});
  EXPECT_NEAR(seconds(streaming), static_cast<double>(streaming.memory.host_weights_bytes) / kSlowBus.bus, 1e-3);
  EXPECT_LT(seconds(tuned(kSlowBus)), 0.6 * seconds(streaming));
}

TEST_F(Tuning, LeavesAllThatShapesAReplyAsItWas) {
  const Plan before = make_plan(model_, {}, card_);
  for (const Rates& rates : {kSlowBus, kEvenMatch, kSlowMemory}) {
    const Plan after = tuned(rates);
    EXPECT_EQ(after.limits.kv.context, before.limits.kv.context);
    EXPECT_EQ(after.limits.kv.recall, before.limits.kv.recall);
    EXPECT_EQ(after.memory.device_bytes(), before.memory.device_bytes());
    EXPECT_EQ(after.parts.size(), 1U);
  }
}

TEST_F(Tuning, CountsTheCpusCopiesAndKeepsThemWithinTheHost) {
  const Plan all = tuned(kSlowBus);
  const size_t without = tuned(kSlowBus, {.cpu_blocks = 0}).host_ram_bytes();
  EXPECT_GT(all.host_ram_bytes(), without);
  EXPECT_EQ(tuned(kSlowMemory, {.cpu_blocks = 4096}).host_ram_bytes(), all.host_ram_bytes());

  card_.uncapped_host_bytes = all.host_ram_bytes();
  EXPECT_LT(tuned(kSlowBus).limits.offload.cpu_blocks, all.limits.offload.cpu_blocks);
  card_.uncapped_host_bytes = without;
  EXPECT_EQ(tuned(kSlowBus).limits.offload.cpu_blocks, 0);
}

TEST_F(Tuning, KeepsFullPrecisionOffTheCpu) {
  EXPECT_EQ(tuned(kSlowBus, {.precision = Precision::f16}).limits.offload.cpu_blocks, 0);
}

}  // namespace
}  // namespace tidepool

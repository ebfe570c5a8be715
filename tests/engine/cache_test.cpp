#include <gmock/gmock.h>

#include "engine/cache/index_loader.h"
#include "engine/cache/lexical_anchors.h"
#include "engine/cache/save_points.h"
#include "engine/engine_rig.h"
#include "support/scarce_host.h"

namespace tidepool::testing {
namespace {

// A conversation of messages of 300 tokens each.
Request conversation(int messages, int max_tokens = 20) {
  Request result = request({}, max_tokens);
  for (int i = 0; i < messages; ++i) {
    result.prompt = joined({result.prompt, text(300, 100 + i)});
    result.borders.push_back(result.stable_tokens = 300 * (i + 1));
  }
  result.prompt = joined({result.prompt, {1, 2, 3}});
  return result;
}

class Caching : public EngineSuite {};

TEST_P(Caching, ALaterTurnEqualsAColdRunUnderEveryPolicy) {
  for (const Policy policy : {Policy::head, Policy::lru, Policy::exact, Policy::qk}) {
    settings.policy = policy;
    Engine warm = engine();
    for (int messages = 1; messages <= 4; ++messages) {
      const Heard heard = ask(warm, conversation(messages));
      EXPECT_EQ(heard.reply->cached_tokens, 300 * (messages - 1));
      if (messages % 2 == 0) expect_as_if_cold(heard, conversation(messages));
    }
  }
}

TEST_P(Caching, AnEditCostsOnlyWhatFollowsItAndTheOldBranchStays) {
  Engine warm = engine();
  ask(warm, conversation(5));
  Request edited = conversation(5);
  edited.prompt[1000] ^= 1;
  const Heard heard = ask(warm, edited);
  EXPECT_EQ(heard.reply->cached_tokens, recurrent() ? 900 : 1000);
  expect_as_if_cold(heard, edited);
  for (const int messages : {5, 2}) {
    const Heard again = ask(warm, conversation(messages));
    EXPECT_GE(again.reply->cached_tokens, 300 * messages);
    expect_as_if_cold(again, conversation(messages));
  }
}

TEST_P(Caching, SideRequestsGoBeforeALongConversation) {
  settings.live_tokens = 2560;
  Engine warm = engine();
  ask(warm, conversation(6));
  for (int i = 0; i < 8; ++i) ask(warm, request(text(200, i), 5));
  EXPECT_GT(warm.status().cache.evictions, 0U);
  EXPECT_GE(ask(warm, conversation(6)).reply->cached_tokens, 1800);
}

TEST_P(Caching, OneContextOfLiveTokensIsEnoughForAnySequenceOfRequests) {
  settings.default_parallel = 1;
  Engine warm = engine();
  for (const int shared : {0, 2040, 1990, 70, 2000}) {
    const Request asked = request(joined({text(shared, 1), text(2044 - shared, 2 + shared)}), 10);
    expect_as_if_cold(ask(warm, asked), asked);
  }
}

// The index has slots for one of them.
TEST_P(Caching, ConversationsThatTakeTurnsStayCachedBeyondTheIndex) {
  if (!GetParam().paged) GTEST_SKIP() << "all chunks stay on the device";
  const auto turn = [](int seed, int tokens) {
    Request asked = request(joined({text(tokens, seed), {1, 2, 3}}), 8);
    asked.stable_tokens = tokens;
    return asked;
  };
  settings.parallel = 1;
  settings.context = 1024;
  for (const Policy policy : {Policy::head, Policy::qk}) {
    settings.policy = policy;
    Engine warm = engine();
    ASSERT_EQ(warm.plan().running_tokens(), 1024);
    for (const int seed : {1, 2, 3}) ask(warm, turn(seed, 1000));
    for (const int seed : {1, 2}) {
      const Heard heard = ask(warm, turn(seed, 1010));
      EXPECT_EQ(heard.reply->cached_tokens, 1000);
      expect_as_if_cold(heard, turn(seed, 1010));
    }
    EXPECT_EQ(warm.status().cache.evictions, 0U);
  }
}

// There is memory for one slab, of 16 chunks.
TEST_P(Caching, OnlyTheRequestThatGetsNoSlabFails) {
  if (!GetParam().paged || recurrent()) GTEST_SKIP() << "the slabs must be those of chunks";
  Plan plan = make_plan(tiny().make(), settings, find_resources(settings));
  plan.limits.kv.slab_bytes = plan.memory.host_bytes / plan.limits.kv.chunks() * 8;
  ScarceHost* device = nullptr;
  Engine scarce(tiny().make(), tokenizer_stopping_at({}), plan, {}, [&](const DeviceOptions& options) {
    auto opened = std::make_unique<ScarceHost>(open_device(options), 3);  // two slabs, and the sampler's report
    device = opened.get();
    return opened;
  });
  const Request brief = request(text(100, 1), 100);
  const Request lengthy = request(text(1500, 2), 5);
  const std::array heard = {submit(scarce, brief), submit(scarce, lengthy)};
  drain(scarce);
  EXPECT_EQ(heard[1]->reply->finish, Finish::failed);
  EXPECT_THAT(heard[1]->reply->failure, ::testing::HasSubstr("out of host memory"));
  EXPECT_EQ(heard[0]->reply->tokens.size(), 100U);

  device->allocations_left = 100;
  EXPECT_EQ(ask(scarce, lengthy).reply->finish, Finish::length);
}

TEST_P(Caching, RepliesUnderPartialAttentionAreReusedOnlyIfAskedAndThenSaySo) {
  settings.budget = settings.dense = 256;
  for (const bool reuse : {false, true}) {
    settings.cache.reuse.reuse_replies = reuse;
    Engine warm = engine();
    const Request first = conversation(2, 100);
    const Request second = request(joined({first.prompt, ask(warm, first).reply->tokens, {4, 5}}), 1);
    Request strict = second;
    strict.exact_only = true;
    const Reply reply = *ask(warm, second).reply;
    EXPECT_EQ(reply.cached_tokens, reuse ? 603 + 99 : recurrent() ? 600 : 603);
    EXPECT_EQ(reply.reused_tokens, reuse ? 99 : 0);
    EXPECT_EQ(reply.exact(), !reuse);
    expect_as_if_cold(ask(warm, strict), strict);
  }
}

TEST_P(Caching, ANewProcessResumesFromTheDisk) {
  use_disk();
  {
    Engine first = engine();
    ask(first, conversation(4));
  }
  for (const int messages : {5, 6, 2}) {
    Engine restarted = engine();
    const Heard heard = ask(restarted, conversation(messages));
    // Of a chunk that goes on otherwise, only its end is known by name.
    EXPECT_GT(heard.reply->cached_tokens, 300 * std::max(2, messages - 1) - (recurrent() ? 1 : kChunkTokens));
    expect_as_if_cold(heard, conversation(messages));
  }
}

// The text has more chunks than are read ahead, so the mishap comes in the middle of the load.
TEST_P(Caching, ALoadMayBeCancelledOrLoseItsChunksOrItsFiles) {
  enum class Mishap : uint8_t { cancelled, evicted, unreadable };
  use_disk();
  const std::filesystem::path files = *settings.cache.folder + "/tidepool-kv";
  for (const Mishap mishap : {Mishap::cancelled, Mishap::evicted, Mishap::unreadable}) {
    {
      Engine first = engine();
      ask(first, conversation(5, 0));
    }
    Engine restarted = engine();
    bool cancelled = false;
    Request asked = conversation(5, 3);
    asked.cancelled = [&] { return cancelled; };
    const auto heard = submit(restarted, asked);
    while (restarted.has_requests() && restarted.status().cache.cached_tokens == 0) restarted.step();
    ASSERT_EQ(restarted.status().requests.at(0).phase, Phase::loading);
    cancelled = mishap == Mishap::cancelled;
    if (mishap == Mishap::evicted) restarted.clear_cache();
    if (mishap == Mishap::unreadable) std::filesystem::remove_all(files);
    drain(restarted);
    EXPECT_EQ(heard->reply->finish, cancelled ? Finish::cancelled : Finish::length);
    expect_as_if_cold(cancelled ? ask(restarted, conversation(5, 3)) : *heard, conversation(5, 3));
    restarted.clear_cache();
    restarted.await_disk();
    restarted.step();
    EXPECT_EQ(restarted.status().cache.host_bytes, 0U);
  }
}

// Memory holds three of the texts, and the engine is never idle.
TEST_P(Caching, TextReachesTheDiskBeforeMemoryLetsItGo) {
  constexpr int kTexts = 24;
  const auto document = [](int seed) {
    Request asked = request(text(650, seed), 2);
    asked.stable_tokens = 640;
    return asked;
  };
  use_disk();
  settings.default_parallel = 2;
  settings.live_tokens = settings.context;
  {
    Engine busy = engine();
    for (int i = 0; i < kTexts; ++i) submit(busy, document(i));
    drain(busy);
    EXPECT_GT(busy.status().cache.evictions, 100U);
    busy.clear_cache();
  }
  Engine restarted = engine();
  for (int i = 0; i < kTexts; ++i) {
    const Heard heard = ask(restarted, document(i));
    EXPECT_GE(heard.reply->cached_tokens, 640) << i;
    if (i % 8 == 0) expect_as_if_cold(heard, document(i));
  }
}

// Memory holds all their chunks, but too few states.
TEST_P(Caching, AStateReachesTheDiskBeforeItsSlotIsTaken) {
  if (!recurrent()) GTEST_SKIP() << "the model has no states";
  use_disk();
  int texts = 0;
  {
    Engine busy = engine();
    texts = busy.plan().limits.saved_states + 8;
    for (int i = 0; i < texts; ++i) submit(busy, request(text(40, i), 0));
    drain(busy);
    EXPECT_EQ(busy.status().cache.evictions, 0U);
  }
  Engine restarted = engine();
  for (int i = 0; i < texts; ++i)
    EXPECT_EQ(ask(restarted, request(joined({text(40, i), {1}}), 1)).reply->cached_tokens, 40) << i;
}

TEST_P(Caching, WhatTheFolderHasLostIsWrittenAgain) {
  use_disk();
  for (const bool loses : {false, true}) {
    Engine running = engine();
    ask(running, conversation(4, 0));
    if (!loses) continue;
    const std::filesystem::path folder = *settings.cache.folder;
    std::filesystem::rename(folder / "tidepool-kv", folder / "lost");
    ask(running, conversation(5));
  }
  Engine restarted = engine();
  EXPECT_GT(ask(restarted, conversation(6)).reply->cached_tokens, 1400);
}

TEST_P(Caching, QuestionsThatBeginAlikeStillShareTheirSystemPrompt) {
  Engine warm = engine();
  const auto asking = [](const Tokens& question) {
    Request asked = request(joined({text(1000, 1), question}), 5);
    asked.system_tokens = 1000;
    return asked;
  };
  ask(warm, asking(text(100, 2)));
  ask(warm, asking(joined({text(5, 3), text(100, 4)})));
  const Request third = asking(joined({text(5, 3), text(100, 5)}));
  const Heard heard = ask(warm, third);
  EXPECT_GE(heard.reply->cached_tokens, 1000);
  expect_as_if_cold(heard, third);
}

TEST_P(Caching, AnotherSaltModelTypeOrRopeNeverHits) {
  use_disk();
  const auto cached = [&](const std::function<void(Model&)>& change, const char* salt = "") {
    Engine fresh = engine(change);
    Request asked = conversation(1, 1);
    asked.cache_salt = salt;
    return ask(fresh, asked).reply->cached_tokens;
  };
  const auto attention = [](Model& model) -> AttentionMixer& {
    return std::get<AttentionMixer>(model.layers[0].mixer);
  };
  EXPECT_EQ(cached({}), 0);
  EXPECT_GE(cached({}), 256);
  EXPECT_EQ(cached({}, "tenant"), 0);
  EXPECT_EQ(cached([](Model& model) { std::swap(model.layers[0].down, model.layers[1].down); }), 0);
  EXPECT_EQ(cached([&](Model& model) { attention(model).shape.key_type = KvType::q4_0; }), 0);
  EXPECT_EQ(cached([&](Model& model) { attention(model).rope.turns.values[3] /= 2; }), 0);
}

INSTANTIATE_TEST_SUITE_P(, Caching, engine_cases(), ::testing::PrintToStringParamName());

class MovedText : public EngineSuite {
 protected:
  // The same three documents in another order, behind another opening.
  Heard ask_reordered(Engine& warm) {
    ask(warm, documents);
    return ask(warm, reordered);
  }

  const Request documents = request(joined({text(10, 9), text(300, 1), text(350, 2), text(400, 3)}), 0);
  const Request reordered = request(joined({text(37, 8), text(400, 3), text(300, 1), text(350, 2), text(30, 7)}), 10);
};

TEST_P(MovedText, CacheblendAtRatioOneEqualsAFullPrefill) {
  settings.cache.reuse = {.recompute = Recompute::cacheblend, .recompute_ratio = 1};
  Engine warm = engine();
  const Heard heard = ask_reordered(warm);
  EXPECT_EQ(heard.reply->moved_tokens, 0);
  expect_as_if_cold(heard, reordered);
}

// With one layer, keys and values depend on no context, so only a wrong rotation or source could show.
TEST_P(MovedText, KeysAreTurnedToTheirNewPositions) {
  const auto one_layer = [](Model& model) {
    model.layers.resize(1);
    std::get<AttentionMixer>(model.layers[0].mixer).shape = {4, 2, 64, 0, KvType::f16, KvType::f16};
  };
  Engine cold = engine(one_layer);
  settings.cache.reuse.recompute = Recompute::selective;
  Engine warm = engine(one_layer);
  const Heard heard = ask_reordered(warm);
  EXPECT_NEAR(heard.reply->moved_tokens, 1050 - 2 * 16, 8);  // two of the documents stay together
  EXPECT_LT(divergence(ask(cold, reordered), heard), 1e-3);
  const Tokens unmoved = joined({text(37, 8), text(300, 1), text(350, 2), text(400, 3), text(30, 7)});
  EXPECT_GT(divergence(ask(cold, request(unmoved, 1)), heard), 1e-2);
}

TEST_P(MovedText, ItsSourceNeedsNoIndexSlot) {
  settings.cache.reuse.recompute = Recompute::selective;
  Engine roomy = engine();
  settings.parallel = 1;
  Engine tight = engine();
  const Heard wanted = ask_reordered(roomy);
  ask(tight, documents);
  ask(tight, request(text(2040, 5), 0));
  const Heard heard = ask(tight, reordered);
  EXPECT_GT(heard.reply->moved_tokens, 1000);
  EXPECT_LE(divergence(wanted, heard), on_gpu() ? 1e-3 : 0);
}

TEST_P(MovedText, ComputingMoreComesCloser) {
  Engine cold = engine();
  const Heard truth = ask(cold, reordered);
  std::vector<double> errors;
  for (const float ratio : {0.15F, 0.9F}) {
    settings.cache.reuse = {.recompute = Recompute::cacheblend, .recompute_ratio = ratio};
    Engine warm = engine();
    const Heard heard = ask_reordered(warm);
    // Anchored passages may lie together and pass the share of their step, by at most as much again.
    EXPECT_LT(heard.reply->moved_tokens, 1050 * (1 - ratio) + 12);
    EXPECT_GT(heard.reply->moved_tokens, std::max(0.0F, 1050 * (1 - 2 * ratio)));
    errors.push_back(divergence(truth, heard));
  }
  EXPECT_LT(errors[1], errors[0] / 2);
}

// A prompt of one step is weighed where it stays, and a longer one in a pass of its own.
TEST_P(MovedText, TheSizeOfStepsHardlyChangesABlend) {
  Engine cold = engine();
  settings.cache.reuse.recompute = Recompute::cacheblend;
  std::vector<Heard> blends;
  for (const int step : {1024, 2048}) {
    settings.step_tokens = step;
    Engine warm = engine();
    blends.push_back(ask_reordered(warm));
  }
  EXPECT_NEAR(blends[0].reply->moved_tokens, blends[1].reply->moved_tokens, 1);
  EXPECT_LT(divergence(blends[0], blends[1]), divergence(ask(cold, reordered), blends[1]) / 10);
}

TEST_P(MovedText, TwoRequestsAreBlendedInOneStep) {
  settings.cache.reuse.recompute = Recompute::cacheblend;
  settings.step_tokens = 1024;
  settings.default_parallel = 2;
  Engine warm = engine();
  ask(warm, request(joined({text(10, 9), text(500, 1), text(480, 2)}), 0));
  const auto shorter = submit(warm, request(joined({text(37, 8), text(480, 2)}), 1));
  const auto longer = submit(warm, request(joined({text(11, 6), text(480, 2), text(500, 1)}), 1));
  drain(warm);
  EXPECT_GT(shorter->reply->moved_tokens, 300);
  EXPECT_GT(longer->reply->moved_tokens, 600);
}

TEST_P(MovedText, BlendedChunksAreNeverServedAsExactOnes) {
  use_disk();
  settings.cache.reuse.recompute = Recompute::cacheblend;
  {
    Engine warm = engine();
    ask_reordered(warm);
    const Reply again = *ask(warm, reordered).reply;
    EXPECT_GT(again.moved_tokens, 500);
    EXPECT_FALSE(again.exact());
    Request salted = reordered;
    salted.cache_salt = "tenant";
    EXPECT_EQ(ask(warm, salted).reply->cached_tokens, 0);
  }
  settings.cache.reuse.recompute = Recompute::all;
  Engine restarted = engine();
  expect_as_if_cold(ask(restarted, reordered), reordered);
}

INSTANTIATE_TEST_SUITE_P(, MovedText, engine_cases(false), ::testing::PrintToStringParamName());

TEST(IndexLoader, BringsALongTextBackInPartsAndKeepsTheEngineAwake) {
  constexpr int kChunks = 5000;
  KvGroup kv({.context = kChunks * kChunkTokens,
              .pool_tokens = kChunkTokens,
              .live_tokens = 2 * kChunks * kChunkTokens,
              .running_tokens = kChunks * kChunkTokens});
  std::vector<int32_t> chunks(kChunks);
  for (int32_t& chunk : chunks) chunk = kv.allocator().create_retained();
  kv.allocator().attach(0, chunks);

  const Wakeup wakeup;
  IndexLoader loader(kv, wakeup);
  int parts = 1;
  for (; !loader.advance(0); ++parts) wakeup.wait();
  EXPECT_GT(parts, 1);
  EXPECT_TRUE(kv.allocator().find(chunks.back()).slot);
}

TEST(LexicalAnchors, MarkThePassagesAroundAQuestionsRarestWords) {
  Tokens document(1000, 1);
  document[100] = 7;
  document[500] = document[700] = 8;
  const auto marked = [&](size_t most) {
    const std::vector<bool> anchored = anchored_passages(document, Tokens{1, 1, 9, 8, 7}, most);
    return std::array<bool, 4>{anchored[110], anchored[300], anchored[490], anchored[710]};
  };
  EXPECT_EQ(marked(1000), (std::array{true, false, true, true}));
  EXPECT_EQ(marked(30), (std::array{true, false, false, false}));
}

TEST(SavePoints, ThinOutWithDistanceAndKeepTheSystemPrompt) {
  Request asked = request(Tokens(100'000), 1);
  asked.system_tokens = 777;
  for (int border = 500; border < 100'000; border += 500) asked.borders.push_back(asked.stable_tokens = border);
  const std::vector<int> points = choose_save_points(asked, 0, 0, 16384);
  EXPECT_LT(points.size(), 24U);
  EXPECT_EQ(std::vector(points.end() - 3, points.end()), (std::vector{98'500, 99'000, 99'500}));
  EXPECT_EQ(std::ranges::count(points, 777), 1);
  for (size_t i = 1; i < points.size(); ++i) EXPECT_LE(points[i] - points[i - 1], 16384);
}

}  // namespace
}  // namespace tidepool::testing

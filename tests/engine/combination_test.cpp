#include <random>

#include "base/error.h"
#include "engine/engine_rig.h"

// Settings and traffic drawn at random, since features break where they meet. --gtest_repeat=N draws on.
namespace tidepool::testing {
namespace {

class Combinations : public EngineSuite {
 protected:
  int below(int bound) { return static_cast<int>(random_() % bound); }
  bool one_in(int odds) { return below(odds) == 0; }
  template <typename T>
  T any_of(std::initializer_list<T> choices) {
    return choices.begin()[below(static_cast<int>(choices.size()))];
  }

  // Those that shape a reply.
  void draw_recall() {
    settings.context = any_of({1100, 2048});
    settings.pin = one_in(3);
    if (!GetParam().paged) return;
    settings.policy = any_of({Policy::head, Policy::head, Policy::lru, Policy::exact, Policy::qk});
    if (settings.policy == Policy::exact) return;
    settings.budget = any_of({256, 384});
    settings.dense = any_of({0, 512});
  }

  void draw_the_rest() {
    settings.step_tokens = any_of({48, 256, 1024});
    settings.default_parallel = any_of({1, 2, 4});
    if (one_in(2)) settings.live_tokens = *settings.context + 64 * below(16);
    if (one_in(5)) settings.split.devices = {GetParam().device, DeviceName()};
    if (one_in(4)) settings.prefill.mode = any_of({Prefill::sparse, Prefill::window});
    if (!recurrent() && one_in(2))
      settings.cache.reuse.recompute = any_of({Recompute::selective, Recompute::cacheblend});
    settings.cache.reuse.reuse_replies = one_in(4);
    if (one_in(2)) use_disk();
    if (one_in(3)) settings.cache.folder_bytes = 1 << 20;
    const std::string source = any_of({"", "off", "lookup", "head", "twin", "block", "prediction head"});
    if (!source.empty()) settings.draft = {source, 1 + below(7), source == "block" && one_in(2), {}, !one_in(4)};
    if (one_in(4)) settings.draft.residency = Residency::request_scoped;
  }

  Engine engine_with_drafter() {
    return engine([&](Model& model) {
      const std::string& source = settings.draft.source;
      if (source == "twin") model.drafter = std::make_unique<Model>(tiny().make());
      if (source == "block" || source == "prediction head")
        model.drafter = std::make_unique<Model>(tiny().make_tapping(model, source == "block" ? 8 : 0));
    });
  }

  // An earlier conversation, perhaps cut short, and then some of a few documents.
  Request draw_request(const std::vector<Tokens>& histories) {
    Request asked = request(histories[below(static_cast<int>(histories.size()))], any_of({0, 1, 12, 80}), random_());
    if (one_in(3))
      asked.prompt.resize(kSystemTokens + below(1 + static_cast<int>(asked.prompt.size()) - kSystemTokens));
    for (int parts = below(4); parts > 0; --parts) {
      asked.borders.push_back(static_cast<int>(asked.prompt.size()));
      const int document = below(6);
      asked.prompt = joined({asked.prompt, text(1 + 64 * document - below(2), document)});
    }
    asked.prompt.resize(std::min<size_t>(asked.prompt.size(), *settings.context - 1 - below(40)));
    std::erase_if(asked.borders, [&](int border) { return border >= std::ssize(asked.prompt); });
    asked.system_tokens = kSystemTokens;
    asked.exact_only = asked.exact_prefill = one_in(3);
    asked.read_cache = !one_in(10);
    asked.background = asked.max_tokens == 0 && one_in(2);
    if (one_in(6)) asked.cancelled = [steps = below(12)]() mutable { return steps-- <= 0; };
    return asked;
  }

  void run_one_draw() {
    draw_recall();
    const Settings plain_settings = settings;
    draw_the_rest();
    std::vector<std::pair<Request, std::shared_ptr<Heard>>> traffic;
    std::vector<Tokens> histories = {text(kSystemTokens, 99)};
    for (int process = 0; process < 2; ++process) {
      Engine busy = engine_with_drafter();
      started_ = true;
      for (int i = 0; i < 6; ++i) {
        const Request asked = draw_request(histories);
        const std::shared_ptr<Heard> heard = traffic.emplace_back(asked, submit(busy, asked)).second;
        for (int steps = any_of({0, 0, 3, 1000}); steps > 0 && busy.has_requests(); --steps) busy.step();
        histories.push_back(joined({asked.prompt, heard->reply ? heard->reply->tokens : Tokens()}));
      }
      drain(busy);
      EXPECT_EQ(busy.status().cache.used_tokens, 0);
    }
    const Settings used = std::exchange(settings, plain_settings);
    Engine plain = engine();
    for (auto& [asked, heard] : traffic) {
      const Reply& reply = heard->reply.value();
      ASSERT_NE(reply.finish, Finish::failed) << reply.failure;
      EXPECT_LT(reply.cached_tokens, reply.prompt_tokens);
      // Under qk, a request that is preempted chooses its chunks at other moments.
      const bool approximate = reply.moved_tokens + reply.reused_tokens + reply.sparse_tokens > 0 ||
                               (used.policy == Policy::qk && reply.partial_steps > 0);
      EXPECT_FALSE(asked.exact_only && reply.moved_tokens + reply.reused_tokens + reply.sparse_tokens > 0);
      if (approximate || reply.finish == Finish::cancelled || asked.max_tokens == 0) continue;
      asked.read_cache = false;
      expect_same(*heard, asked, plain);
    }
  }

  static constexpr int kSystemTokens = 100;
  std::mt19937 random_;
  bool started_ = false;  // the planner may refuse a draw
};

TEST_P(Combinations, EveryRequestEndsAndOnlyThoseThatSaySoAreApproximate) {
  static uint32_t next_seed = 0;
  const Settings defaults = settings;
  for (int draws = 0; draws < 3 && !HasFailure();) {
    SCOPED_TRACE(next_seed);
    random_.seed(next_seed++);
    settings = defaults;
    started_ = false;
    try {
      run_one_draw();
      ++draws;
    } catch (const Error& refusal) {
      ASSERT_FALSE(started_) << refusal.what();
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Combinations, engine_cases(), ::testing::PrintToStringParamName());

}  // namespace
}  // namespace tidepool::testing

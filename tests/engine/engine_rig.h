#pragma once

#include <fmt/core.h>

#include <filesystem>
#include <functional>
#include <limits>
#include <memory>
#include <vector>

#include "engine/engine.h"
#include "engine/teacher.h"
#include "plan/planner.h"
#include "support/cuda.h"
#include "support/devices.h"
#include "support/page_choices.h"
#include "support/tiny_model.h"
#include "text/tokenizer_spec.h"

namespace tidepool::testing {

using Tokens = std::vector<Token>;

// Only its stop tokens matter to the engine.
inline Tokenizer tokenizer_stopping_at(Tokens stops) {
  TokenizerSpec spec{.alphabet = TokenizerSpec::Alphabet::characters, .stops = std::move(stops)};
  for (int i = 0; i < TinyModel::kVocabulary; ++i)
    spec.vocabulary.push_back({fmt::format("<0x{:02X}>", i), TokenizerSpec::Kind::byte});
  return Tokenizer(std::move(spec));
}

inline Tokens joined(std::initializer_list<Tokens> parts) {
  Tokens all;
  for (const Tokens& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

inline Tokens text(int count, uint64_t seed) { return TinyModel::tokens(count, seed); }

inline Request request(Tokens prompt, int max_tokens, uint64_t seed = 1) {
  return {.prompt = std::move(prompt), .max_tokens = max_tokens, .sampling = {.seed = seed}};
}

// All that a request has been told.
struct Heard {
  std::optional<Reply> reply;
  std::vector<float> first_logits;
  std::vector<std::vector<float>> logprobs;  // [token of the reply][vocabulary], if it asked for them

  // Where it began, where it began again after each preemption, and where it ended.
  struct Mark {
    size_t tokens;
    size_t choices;  // that the suite had recorded
  };
  std::vector<Mark> marks;
};

inline std::vector<float> log_softmax(std::vector<float> logits) {
  const auto total = static_cast<float>(log_sum_exp(logits));
  for (float& logit : logits) logit -= total;
  return logits;
}

// What the device has reported, against the whole row.
inline void expect_logprobs(const Logprobs& reported, std::vector<float> row) {
  constexpr float kRounding = 1e-4F;
  EXPECT_NEAR(reported.chosen.value, row[reported.chosen.token], kRounding);
  for (const auto& [token, value] : reported.top) EXPECT_NEAR(value, row[token], kRounding);
  const auto end = row.begin() + std::ssize(reported.top);
  std::partial_sort(row.begin(), end, row.end(), std::greater());
  for (size_t i = 0; i < reported.top.size(); ++i) EXPECT_NEAR(reported.top[i].value, row[i], kRounding);
}

inline void step_or_sleep(Engine& engine) {
  if (!engine.step() && engine.has_requests()) engine.wakeup().wait();
}

inline void drain(Engine& engine) {
  while (engine.has_requests()) step_or_sleep(engine);
}

// Counts the calls of step() that the reply takes.
inline Reply generate(Engine& engine, Request asked, int* calls = nullptr) {
  Reply result;
  asked.on_finish = [&](const Reply& reply) { result = reply; };
  engine.submit(std::move(asked));
  for (; engine.has_requests(); step_or_sleep(engine)) {
    if (calls != nullptr) ++*calls;
  }
  return result;
}

inline Reply generate(Engine&& engine, Request asked) { return generate(engine, std::move(asked)); }

inline double divergence(const Heard& a, const Heard& b) { return divergence(a.first_logits, b.first_logits); }

struct EngineCase {
  std::string name;
  DeviceName device;
  bool recurrent;
  bool paged;
  bool fused;  // requests leave their logits on the device, which then samples within the step and may run ahead
};

inline std::ostream& operator<<(std::ostream& out, const EngineCase& each) { return out << each.name; }

inline auto engine_cases(bool with_recurrent = true) {
  std::vector<EngineCase> cases;
  for (const DeviceName& device : {DeviceName(), cuda_device()}) {
    for (int kind = 0; kind < 8; ++kind) {
      const bool paged = (kind & 1) != 0, recurrent = (kind & 2) != 0, fused = (kind & 4) != 0;
      if ((recurrent && !with_recurrent) || (fused && device == DeviceName() && !(paged && recurrent))) continue;
      cases.push_back({fmt::format("{}_{}_{}{}", device.backend, recurrent ? "hybrid" : "dense",
                                   paged ? "paged" : "unpaged", fused ? "_fused" : ""),
                       device, recurrent, paged, fused});
    }
  }
  return ::testing::ValuesIn(cases);
}

// A suite for each device, kind of model and kind of pool.
class EngineSuite : public ::testing::TestWithParam<EngineCase> {
 protected:
  void SetUp() override {
    if (on_gpu() && cuda_device_count() == 0) GTEST_SKIP() << "no CUDA device";
    if (GetParam().paged) settings.pool = {PoolRequest::Kind::tokens, 512};
  }

  void TearDown() override {
    if (folder_) std::filesystem::remove_all(*folder_);
  }

  void use_disk() {
    if (folder_) std::filesystem::remove_all(*folder_);
    folder_ = ::testing::TempDir() + "tidepool-XXXXXX";
    ASSERT_NE(mkdtemp(folder_->data()), nullptr);
    settings.cache.folder = folder_;
  }

  TinyModel& tiny() { return tiny_; }
  static bool on_gpu() { return GetParam().device == cuda_device(); }
  static bool recurrent() { return GetParam().recurrent; }

  Engine engine(const std::function<void(Model&)>& change = {}) {
    Model model = tiny_.make();
    if (change) change(model);
    Plan plan = make_plan(model, settings, find_resources(settings));
    if (change_plan) change_plan(plan);
    const auto spied = [&](const DeviceOptions& options) {
      return std::make_unique<ChoiceSpy>(open(options), choices_);
    };
    return {std::move(model), tokenizer_stopping_at(stops), plan, {}, spied};
  }

  std::shared_ptr<Heard> submit(Engine& engine, Request asked) {
    auto heard = std::make_shared<Heard>(Heard{.marks = {{0, choices_.recorded()}}});
    const auto latest = std::make_shared<std::vector<float>>();
    asked.logit_rows = 1;
    asked.on_logits = [heard, latest](std::span<const float> logits) {
      latest->assign(logits.begin(), logits.end());
      if (heard->first_logits.empty()) heard->first_logits = *latest;
    };
    if (!GetParam().fused || asked.constraint) {
      asked.logit_rows = std::numeric_limits<int>::max();
      asked.top_logprobs = 3;
      asked.on_logprobs = [heard, latest](const Logprobs& each) {
        expect_logprobs(each, heard->logprobs.emplace_back(log_softmax(*latest)));
      };
    }
    asked.on_finish = [this, heard](const Reply& reply) {
      heard->reply = reply;
      heard->marks.push_back({reply.tokens.size(), choices_.recorded()});
    };
    const auto number = std::make_shared<uint64_t>();
    asked.cancelled = [this, &engine, heard, number, cancelled = asked.cancelled] {  // asked before each step
      for (const RequestStatus& each : engine.status().requests) {
        const auto tokens = static_cast<size_t>(each.reply_tokens);
        if (each.number == *number && each.phase == Phase::waiting && tokens > heard->marks.back().tokens)
          heard->marks.push_back({tokens, choices_.recorded()});
      }
      return cancelled && cancelled();
    };
    engine.submit(std::move(asked));
    *number = std::ranges::max(engine.status().requests, {}, &RequestStatus::number).number;
    return heard;
  }

  Heard ask(Engine& engine, Request asked) {
    const std::shared_ptr<Heard> heard = submit(engine, std::move(asked));
    drain(engine);
    return *heard;
  }

  // Teacher-forces the whole reply on the reference, with the page choice held. The CPU must agree bit for bit, and a
  // GPU within the promised divergence.
  void expect_same(const Heard& heard, const Request& asked, Engine& reference) {
    const Reply& reply = heard.reply.value();
    ASSERT_FALSE(reply.tokens.empty()) << reply.failure;
    ASSERT_EQ(std::ssize(reply.tokens),
              std::min<int>(asked.max_tokens.value(), *settings.context - asked.prompt.size()));
    const Heard wanted = force(heard, asked, reference);
    ASSERT_EQ(wanted.reply.value().tokens, reply.tokens);
    EXPECT_EQ(wanted.reply->partial_steps, reply.partial_steps);
    EXPECT_LT(divergence(wanted, heard), kMostDivergence);
    EXPECT_TRUE(on_gpu() || wanted.first_logits == heard.first_logits);
    if (!asked.constraint) {
      EXPECT_EQ(stray_tokens(asked, reply.tokens, wanted.logprobs, on_gpu() ? kGpuMargin : kRoundingMargin),
                std::vector<size_t>());
    }
    if (!GetParam().fused || asked.constraint) expect_close(wanted.logprobs, heard.logprobs);
  }

  void expect_as_if_cold(const Heard& heard, const Request& asked) {
    const Settings own = settings;
    settings.cache = {};
    Engine cold = engine();
    expect_same(heard, asked, cold);
    settings = own;
  }

  Settings settings{
      .device = GetParam().device, .threads = 1, .context = 2048, .step_tokens = 256, .default_parallel = 4};
  std::function<void(Plan&)> change_plan;
  Tokens stops;
  Engine::DeviceOpener open = open_device;

 private:
  static constexpr double kMostDivergence = 1e-3;
  static constexpr float kGpuMargin = 0.045F;      // the deviation of the logits at that divergence
  static constexpr float kRoundingMargin = 1e-5F;  // between logits and log probabilities

  // A preempted reply computes its tokens again, and may then choose other pages. So each stretch has a run of its own.
  Heard force(const Heard& heard, Request asked, Engine& reference) {
    asked.cancelled = {};
    Heard forced;
    for (auto end = heard.marks.begin() + 1; end != heard.marks.end(); ++end) {
      asked.max_tokens = end->tokens;
      asked.constraint = std::make_shared<Teacher>(heard.reply->tokens);
      const std::vector<std::vector<float>> earlier = std::move(forced.logprobs);
      const double overruled = choices_.hold(end[-1].choices, end->choices, [&] { forced = ask(reference, asked); });
      EXPECT_LE(overruled, on_gpu() ? kMostOverruledShare : 0);
      std::ranges::copy(earlier, forced.logprobs.begin());
    }
    return forced;
  }

  // One wrong row must not hide in the mean of a long reply.
  static void expect_close(const std::vector<std::vector<float>>& wanted, const std::vector<std::vector<float>>& got) {
    ASSERT_EQ(got.size(), wanted.size());
    EXPECT_TRUE(on_gpu() || got == wanted);
    double sum = 0;
    for (size_t i = 0; i < got.size(); ++i) {
      const double own = divergence(wanted[i], got[i]);
      ASSERT_LT(own, 10 * kMostDivergence) << "at token " << i;
      sum += own;
    }
    EXPECT_LT(sum / static_cast<double>(got.size()), kMostDivergence);
  }

  PageChoices choices_;
  std::optional<std::string> folder_;
  TinyModel tiny_{GetParam().recurrent};
};

}  // namespace tidepool::testing

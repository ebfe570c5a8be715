#pragma once

#include <fmt/core.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <vector>

#include "engine/engine.h"
#include "support/devices.h"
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
  std::vector<float> logprobs;
};

inline std::shared_ptr<Heard> submit(Engine& engine, Request asked) {
  auto heard = std::make_shared<Heard>();
  asked.on_first_logits = [heard](std::span<const float> logits) {
    heard->first_logits.assign(logits.begin(), logits.end());
  };
  asked.on_logprobs = [heard](const Logprobs& each) { heard->logprobs.push_back(each.chosen.value); };
  asked.on_finish = [heard](const Reply& reply) { heard->reply = reply; };
  engine.submit(std::move(asked));
  return heard;
}

inline void drain(Engine& engine) {
  while (engine.has_requests()) engine.step();
}

inline Heard ask(Engine& engine, Request asked) {
  const std::shared_ptr<Heard> heard = submit(engine, std::move(asked));
  drain(engine);
  return *heard;
}

inline double divergence(const Heard& a, const Heard& b) {
  const Logprobs first = logprobs_of(a.first_logits, 0, TinyModel::kVocabulary);
  double sum = 0;
  for (const auto& [token, value] : first.top)
    sum += std::exp(value) * (value - logprobs_of(b.first_logits, token, 0).chosen.value);
  return sum;
}

struct EngineCase {
  std::string name;
  DeviceKind device;
  bool recurrent;
  bool paged;
};

inline std::ostream& operator<<(std::ostream& out, const EngineCase& each) { return out << each.name; }

inline auto engine_cases(bool with_recurrent = true) {
  std::vector<EngineCase> cases;
  for (const DeviceKind device : {DeviceKind::cpu, DeviceKind::cuda}) {
    for (int kind = 0; kind < (with_recurrent ? 4 : 2); ++kind) {
      cases.push_back({fmt::format("{}_{}_{}", device == DeviceKind::cpu ? "cpu" : "cuda",
                                   kind / 2 ? "hybrid" : "dense", kind % 2 ? "paged" : "unpaged"),
                       device, kind / 2 == 1, kind % 2 == 1});
    }
  }
  return ::testing::ValuesIn(cases);
}

// A suite for each device, kind of model and kind of pool.
class EngineSuite : public ::testing::TestWithParam<EngineCase> {
 protected:
  void SetUp() override {
    if (on_gpu() && gpu_count() == 0) GTEST_SKIP() << "no CUDA device";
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
  static bool on_gpu() { return GetParam().device == DeviceKind::cuda; }
  static bool recurrent() { return GetParam().recurrent; }

  Engine engine(const std::function<void(Model&)>& change = {}) {
    Model model = tiny_.make();
    if (change) change(model);
    Plan plan = make_plan(model, settings, find_resources(settings));
    plan.steps_ahead = steps_ahead.value_or(plan.steps_ahead);
    return {std::move(model), tokenizer_stopping_at(stops), plan};
  }

  // Bit for bit on the CPU; on a GPU, within the promised divergence.
  static void expect_same(const Heard& a, const Heard& b) {
    EXPECT_LT(divergence(a, b), 1e-3);
    if (on_gpu()) return;
    EXPECT_EQ(a.first_logits, b.first_logits);
    EXPECT_EQ(a.logprobs, b.logprobs);
    EXPECT_EQ(a.reply->tokens, b.reply->tokens);
  }

  void expect_as_if_cold(const Heard& heard, const Request& asked) {
    const Settings own = settings;
    settings.cache = {};
    Engine cold = engine();
    expect_same(heard, ask(cold, asked));
    settings = own;
  }

  Settings settings{
      .device = GetParam().device, .threads = 1, .context = 2048, .step_tokens = 256, .default_parallel = 4};
  std::optional<int> steps_ahead;  // in place of the plan's
  Tokens stops;

 private:
  std::optional<std::string> folder_;
  TinyModel tiny_{GetParam().recurrent};
};

}  // namespace tidepool::testing

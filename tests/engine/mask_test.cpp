#include <algorithm>
#include <array>
#include <semaphore>
#include <thread>

#include "engine/engine_rig.h"

// Masks are made beside the engine's thread, and log probabilities on the device. Neither changes a reply.
namespace tidepool::testing {
namespace {

// Allows the tokens of one class out of three, which depends on all that came before. Each mask needs a permit.
class Gated final : public Constraint {
 public:
  using Permits = std::counting_semaphore<>;

  explicit Gated(std::shared_ptr<Permits> permits = nullptr) : permits_(std::move(permits)) {}

  bool restrict(std::span<uint32_t> allowed) override {
    EXPECT_NE(std::this_thread::get_id(), engines_thread_);
    if (permits_) permits_->acquire();
    std::ranges::fill(allowed, 0);
    for (Token token = sum_ % 3; token < TinyModel::kVocabulary; token += 3) allowed[token / 32] |= 1U << token % 32;
    return true;
  }
  void accept(Token token) override { sum_ += token + 1; }
  std::unique_ptr<Constraint> fork() const override { return std::make_unique<Gated>(*this); }

 private:
  std::shared_ptr<Permits> permits_;
  std::thread::id engines_thread_ = std::this_thread::get_id();
  int sum_ = 0;
};

Request constrained(std::shared_ptr<Gated::Permits> permits = nullptr) {
  Request asked = request(text(70, 1), 12);
  asked.sampling.logit_bias = {{6, 4.0F}, {7, 4.0F}, {8, 4.0F}};
  asked.constraint = std::make_shared<Gated>(std::move(permits));
  return asked;
}

class Masks : public EngineSuite {};

TEST_P(Masks, ALateOneHoldsUpNoOtherRequestAndChangesNothing) {
  Engine shared = engine();
  const auto permits = std::make_shared<Gated::Permits>(0);
  const std::shared_ptr<Heard> late = submit(shared, constrained(permits));
  for (int token = 0; token < 12; ++token) {
    const std::shared_ptr<Heard> bystander = submit(shared, request(text(10, 2 + token), 5));
    while (!bystander->reply) step_or_sleep(shared);
    EXPECT_EQ(std::ssize(late->logprobs), token);
    EXPECT_FALSE(shared.step());
    permits->release();
    while (std::ssize(late->logprobs) == token) step_or_sleep(shared);
  }
  Engine alone = engine();
  EXPECT_TRUE(on_gpu() || late->reply.value().tokens == ask(alone, constrained()).reply->tokens);
  Engine cold = engine();
  expect_same(*late, constrained(), cold);
}

TEST_P(Masks, ARequestCanBeCancelledWhileItWaitsForOne) {
  Engine shared = engine();
  const auto permits = std::make_shared<Gated::Permits>(0);
  Request asked = constrained(permits);
  bool cancelled = false;
  asked.cancelled = [&] { return cancelled; };
  const std::shared_ptr<Heard> heard = submit(shared, asked);
  while (shared.step()) {
  }
  cancelled = true;
  shared.step();
  permits->release();
  EXPECT_EQ(heard->reply.value().finish, Finish::cancelled);
  expect_as_if_cold(ask(shared, constrained()), constrained());
}

TEST_P(Masks, AConstraintThatThrowsFailsItsOwnRequest) {
  Engine shared = engine();
  Request failing = request(text(20, 1), 5);
  failing.constraint = std::make_shared<Teacher>(Tokens{5, 6});
  const Request free = request(text(30, 2), 8);
  const std::array heard = {submit(shared, failing), submit(shared, free)};
  drain(shared);
  EXPECT_EQ(heard[0]->reply.value().finish, Finish::failed);
  EXPECT_EQ(heard[0]->reply->tokens, (Tokens{5, 6}));
  expect_as_if_cold(*heard[1], free);
}

TEST_P(Masks, AReplyWithMasksAndLogProbabilitiesRunsAhead) {
  std::vector<std::vector<float>> values;
  std::vector<Tokens> replies;
  for (const int steps : {0, 7}) {
    change_plan = [steps](Plan& plan) { plan.steps_ahead = steps; };
    Request asked = constrained();
    asked.max_tokens = 40;
    asked.top_logprobs = 20;
    values.emplace_back();
    asked.on_logprobs = [&](const Logprobs& each) {
      values.back().insert(values.back().end(), {each.chosen.value, each.top.at(0).value, each.top.at(19).value});
    };
    Engine own = engine();
    int calls = 0;
    replies.push_back(generate(own, asked, &calls).tokens);
    EXPECT_EQ(calls<40, steps> 0);
  }
  EXPECT_EQ(replies[0], replies[1]);
  EXPECT_EQ(values[0], values[1]);
}

// The rig holds each against the row of logits.
TEST_P(Masks, LogProbabilitiesAreTheModelsOwnWhateverDecidesTheToken) {
  Request asked = constrained();
  asked.sampling.repetition_penalty = 0.5F;
  asked.forced_tokens = {{0, 100}, {5, 7}};
  Engine own = engine();
  const Heard heard = ask(own, asked);
  EXPECT_EQ(heard.logprobs.size(), 12);
  EXPECT_EQ(heard.reply.value().tokens.at(0), 100);
  EXPECT_GT(std::ranges::count_if(heard.reply->tokens, [](Token token) { return token >= 6 && token <= 8; }), 1);
}

INSTANTIATE_TEST_SUITE_P(, Masks, engine_cases(), ::testing::PrintToStringParamName());

}  // namespace
}  // namespace tidepool::testing

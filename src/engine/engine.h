#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/planner.h"
#include "engine/sampling.h"
#include "model/runner.h"
#include "text/tokenizer.h"

namespace tidepool {

struct Request {
  std::vector<Token> prompt;
  // How much of the prompt the next one is expected to repeat. A recurrent model can resume only from there.
  int stable_tokens = 0;
  int system_tokens = 0;          // at its start; Settings::pin keeps them attended
  std::optional<int> max_tokens;  // unset: until the window is full
  Sampling sampling;

  // Any of these may be empty. `cancelled` is asked before each step.
  Progress progress;
  std::function<void(Token)> on_token;
  std::function<bool()> cancelled;
};

// How many tokens the two begin with in common.
int shared_prefix(std::span<const Token> a, std::span<const Token> b);

enum class Finish : uint8_t { stop, length, window, cancelled };

struct Reply {
  std::vector<Token> tokens;  // without the one that ended it
  Finish finish = Finish::stop;
  int prompt_tokens = 0;
  int cached_tokens = 0;
  int read_tokens = 0;         // the rest of the prompt, unless it was cancelled
  double prefill_seconds = 0;  // up to the first token
  int decode_steps = 0;
  double decode_seconds = 0;
  int partial_steps = 0;  // those that attended to the budget and not to everything
  PagingStats paging;

  double decode_tokens_per_second() const { return decode_steps > 0 ? decode_steps / decode_seconds : 0; }
};

// Throws if the prompt cannot be answered under this plan. Engine::generate checks too; this needs no weights.
void check_prompt(const Model& model, const Plan& plan, std::span<const Token> prompt);

// A loaded model that answers one request at a time. It keeps the last one's context, and reads only what is new.
class Engine {
 public:
  Engine(Model model, Tokenizer tokenizer, const Plan& plan, const Progress& progress = {});

  Reply generate(const Request& request);

  // Feeds a token as if the last reply had gone on with it, and returns the logits of the next.
  std::vector<float> force(Token token);

  // For later replies. At most the plan's first partial position.
  void set_budget(int budget);

  const Plan& plan() const { return plan_; }
  Device& device() { return *device_; }
  Runner& runner() { return runner_; }

 private:
  int rewind_to_shared_prefix(std::span<const Token> prompt);
  std::optional<Token> read_prompt(const Request& request);
  Token step_and_sample(const Extension& extension, const Request& request);
  Extension reply_row(const Token& token);
  std::optional<Finish> accept(Token token, const Request& request, Reply& reply) const;

  Plan plan_;
  Tokenizer tokenizer_;
  std::unique_ptr<Device> device_;
  Runner runner_;

  std::vector<Token> history_;  // what the runner holds
  int exact_tokens_ = 0;        // how many of those it holds as if it had read them in a prompt
  int pinned_tokens_ = 0;
  Snapshot resume_point_;
};

}  // namespace tidepool

#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/planner.h"
#include "engine/request.h"
#include "engine/status.h"
#include "model/runner.h"
#include "text/tokenizer.h"

namespace tidepool {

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

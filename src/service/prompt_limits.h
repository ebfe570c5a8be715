#pragma once

#include <span>

#include "plan/planner.h"
#include "service/query.h"

namespace tidepool::service {

// The prompts that one model can take under one plan. Each check throws Refusal.
class PromptLimits {
 public:
  PromptLimits(const Model& model, const Plan& plan, const Settings& settings);

  // Text far beyond any that could fit is refused by its size, since tokenizing it would take seconds.
  void check_text(const Prompt& prompt) const;
  void check_tokens(std::span<const Token> prompt) const;
  // `field` is the part of the request that names the token.
  void check_token(Token token, const char* field) const;

 private:
  [[noreturn]] void refuse_as_too_long(size_t tokens) const;

  int context_length_;
  int trained_context_;
  bool short_of_memory_;  // that, and not the user or the model, set the context length
  int vocabulary_;
};

}  // namespace tidepool::service

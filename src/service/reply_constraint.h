#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/request.h"
#include "service/query.h"
#include "text/reply/grammar.h"
#include "text/reply/reply_parser.h"

namespace tidepool::service {

// Ends the reasoning when its budget is spent, and holds the answer after it to a grammar.
class ReplyConstraint final : public Constraint {
 public:
  ReplyConstraint(Tokenizer tokenizer, ReplyParser::Start start, Tags think, int thinking_tokens,
                  std::string_view closing_words, const std::optional<GrammarWalk>& grammar);

  bool restrict(std::span<uint32_t> allowed) override;
  void accept(Token token) override;
  std::unique_ptr<Constraint> fork() const override { return std::make_unique<ReplyConstraint>(*this); }
  void on_draw() const override;

  // Any thread may ask these two, and they speak for the forks as well.
  bool cut_thinking() const { return outcome_->cut; }
  // Whether the reply that was parsed from the tokens is whole and follows its schemas.
  bool kept(const Message& reply) const;

 private:
  // Of the tokens that were drawn, whichever fork they were drawn under.
  struct Outcome {
    std::atomic<bool> cut = false;
    std::atomic<bool> stuck = false;
  };

  bool closes_thinking() const { return phase_ == ReplyParser::Start::reasoning && thinking_left_ <= 0; }

  Tokenizer tokenizer_;
  Tags think_;
  ReplyParser::Start phase_;
  int thinking_left_;
  std::optional<Token> think_token_;
  std::vector<Token> closing_;
  size_t closed_ = 0;   // how much of that has been forced
  std::string recent_;  // enough text to see a tag in
  std::optional<GrammarWalk> grammar_;
  std::shared_ptr<Outcome> outcome_ = std::make_shared<Outcome>();
};

}  // namespace tidepool::service

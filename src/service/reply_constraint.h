#pragma once

#include <atomic>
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

  bool cut_thinking() const { return cut_; }
  // Whether the reply that was parsed from the tokens is whole and follows its schemas. Any thread may ask.
  bool kept(const Message& reply) const;

 private:
  Tokenizer tokenizer_;
  Tags think_;
  ReplyParser::Start phase_;
  int thinking_left_;
  std::optional<Token> think_token_;
  std::vector<Token> closing_;
  size_t closed_ = 0;   // how much of that has been forced
  std::string recent_;  // enough text to see a tag in
  std::optional<GrammarWalk> grammar_;
  std::atomic<bool> cut_ = false;
};

}  // namespace tidepool::service

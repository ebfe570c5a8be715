#include "service/reply_constraint.h"

#include <algorithm>
#include <utility>

#include "text/reply/markers.h"

namespace tidepool::service {
namespace {

using enum ReplyParser::Start;

void allow(Token token, std::span<uint32_t> bits) {
  if (token / 32 < std::ssize(bits)) bits[token / 32] |= 1U << token % 32;
}

void forbid(Token token, std::span<uint32_t> bits) {
  if (token / 32 < std::ssize(bits)) bits[token / 32] &= ~(1U << token % 32);
}

}  // namespace

ReplyConstraint::ReplyConstraint(Tokenizer tokenizer, ReplyParser::Start start, Tags think, int thinking_tokens,
                                 std::string_view closing_words, const std::optional<GrammarWalk>& grammar)
    : tokenizer_(std::move(tokenizer)),
      think_(think),
      phase_(start),
      thinking_left_(thinking_tokens),
      grammar_(grammar) {
  const std::string_view tag = think.open.substr(0, think.open.find_first_of(">]") + 1);  // a word may follow it
  if (const std::vector<Token> opening = tokenizer_.encode(tag, Specials::parse); opening.size() == 1)
    think_token_ = opening.front();
  const std::string_view words = closing_words.substr(0, closing_words.find(think_.close));
  closing_ =
      tokenizer_.encode(std::string(words.empty() ? "\n" : "\n\n").append(words).append(think_.close), Specials::parse);
}

bool ReplyConstraint::restrict(std::span<uint32_t> allowed) {
  if (closes_thinking()) {
    std::ranges::fill(allowed, 0);
    allow(closing_[closed_], allowed);
    return true;
  }
  if (!grammar_) return false;
  if (phase_ == reasoning) {
    // An answer is owed, so the reply cannot end here.
    std::ranges::fill(allowed, UINT32_MAX);
    for (const Token stop : tokenizer_.stops()) forbid(stop, allowed);
    return true;
  }
  grammar_->allowed(allowed);
  if (phase_ == either && think_token_) allow(*think_token_, allowed);
  return true;
}

void ReplyConstraint::accept(Token token) {
  recent_ += tokenizer_.piece(token);
  if (phase_ == reasoning) {
    const bool forced = thinking_left_-- <= 0;
    if (forced ? ++closed_ == closing_.size() : recent_.find(think_.close) != std::string::npos) phase_ = answer;
  } else if (phase_ == either && (token == think_token_ || after_blanks(recent_).starts_with(think_.open))) {
    phase_ = reasoning;
  } else {
    if (!think_.open.starts_with(after_blanks(recent_))) phase_ = answer;
    if (grammar_) grammar_->accept(token);
  }
  if (phase_ != either) recent_.erase(0, recent_.size() - std::min(recent_.size(), think_.close.size()));
}

void ReplyConstraint::on_draw() const {
  if (closes_thinking()) outcome_->cut = true;
  if (grammar_ && grammar_->stuck()) outcome_->stuck = true;
}

bool ReplyConstraint::kept(const Message& reply) const {
  std::vector<GrammarWalk::Call> calls;
  for (const ToolCall& call : reply.calls) calls.push_back({call.name, call.arguments});
  return !grammar_ || (!outcome_->stuck && grammar_->keeps(reply.content, calls));
}

}  // namespace tidepool::service

#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "service/completion_backend.h"
#include "service/notifier.h"
#include "service/reply_constraint.h"
#include "text/text_stream.h"

namespace tidepool::service {

// A reply that has reached its client.
struct Answer {
  Message message;
  int prompt_tokens = 0;
  int moved_tokens = 0;  // of those
};

// The replies to one query. The engine's thread only posts tokens here; the thread that asks for events does the
// decoding and parsing.
class Stream final : public EventSource {
 public:
  Stream(Tokenizer tokenizer, int prompt_tokens);
  ~Stream() override;

  // Sets the request's callbacks, to make it the next choice. `on_end` runs on the engine's thread, which `notifier`
  // must outlive.
  void add_choice(Request& request, const Query& query, ReplyParser::Options parsing,
                  std::shared_ptr<ReplyConstraint> constraint, Notifier& notifier, std::function<void()> on_end);
  // Called when the stream is dropped, if its first choice has run to its end.
  void on_complete_reply(std::function<void(const Answer&)> callback) { on_complete_reply_ = std::move(callback); }

  int prompt_tokens() const override { return prompt_tokens_; }
  std::optional<Event> next(std::chrono::milliseconds wait) override;
  void interrupt() override;
  bool ended() const override { return events_.empty() && finished_ == choices_.size(); }

 private:
  struct Posted;
  struct Mailbox;
  struct Choice;

  void take_token(int index, Token token, const std::optional<Logprobs>& logprobs);
  void take_end(int index, Reply reply);
  ReplyPieces parse(int index, const std::string& text);
  void emit(int index, const ReplyPieces& pieces);

  Tokenizer tokenizer_;
  int prompt_tokens_;
  std::shared_ptr<Mailbox> mailbox_;
  std::vector<std::unique_ptr<Choice>> choices_;
  std::deque<Event> events_;
  size_t finished_ = 0;
  std::function<void(const Answer&)> on_complete_reply_;
};

}  // namespace tidepool::service

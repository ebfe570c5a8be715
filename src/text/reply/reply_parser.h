#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "text/reply/call_reader.h"

namespace tidepool {

// Parts a reply into reasoning, answer and calls while it is written. However the text is cut, the pieces join into the
// same. Blanks around markup belong to the markup.
class ReplyParser {
 public:
  enum class Start : uint8_t {
    plain,      // there is no markup, as in a raw completion
    answer,     // it cannot reason
    either,     // it may open its reasoning itself
    reasoning,  // the prompt has opened it
  };

  struct Options {
    Start start = Start::either;
    CallSyntax syntax = CallSyntax::tagged_json;
    std::vector<Tool> tools;  // without any, nothing is a call
    bool one_call = false;
    std::vector<std::string> stops;  // sought in the answer alone
    Tags think = kThinkTags.front();
    std::string_view spelled_end;  // of the turn, for models that sometimes write that token as text
    bool verbatim_answer = false;  // a grammar holds it, so nothing inside it is markup
  };

  explicit ReplyParser(Options options);
  ReplyParser(const ReplyParser&) = delete;
  ReplyParser& operator=(const ReplyParser&) = delete;

  // Takes whole characters.
  ReplyPieces push(std::string_view text);
  // `stopped` says that the model ended the reply itself.
  ReplyPieces finish(bool stopped);

  bool reasoning() const { return state_ == State::reasoning; }
  bool answering() const { return state_ == State::start || state_ == State::answer; }
  // Whether a stop string, or the one call that was allowed, has ended the reply.
  bool ended() const { return state_ == State::ended; }
  const std::optional<std::string>& stop_string() const { return stop_string_; }

 private:
  enum class State : uint8_t { start, reasoning, answer, call, after_call, ended };

  // Each takes from the front of unread_, and says whether there may be more to do.
  bool read_start();
  bool read_reasoning();
  bool read_answer();
  bool continue_call();
  bool read_after_call();

  void read_all();
  void enter(State state, size_t markup_bytes);
  void open_call(size_t markup_bytes);
  void give_up_call();
  void write(ReplyPiece::Kind kind, std::string_view text);
  void write_answer(std::string_view text, bool whole);
  bool tagged_calls() const { return !options_.tools.empty() && options_.syntax != CallSyntax::bare_json; }

  bool only_calls(bool whole);

  Options options_;
  Tags call_tags_;
  State state_;
  std::string buffer_;
  std::string_view unread_;  // its end
  bool whole_ = false;       // no more is coming
  bool stopped_ = false;
  ReplyPieces out_;

  bool drops_blanks_ = false;  // those that follow markup
  std::string blanks_;         // held back, in case markup follows
  std::string maybe_stop_;
  std::optional<std::string> stop_string_;
  bool may_be_bare_call_;
  std::unique_ptr<CallReader> call_;
  std::string call_so_far_;  // until it has a name
  int long_rereads_ = 0;

  // How far only_calls() has come in unread_.
  size_t calls_end_ = 0;
  size_t call_searched_ = 0;
};

}  // namespace tidepool

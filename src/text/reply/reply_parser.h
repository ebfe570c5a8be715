#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "text/reply/lookahead.h"
#include "text/reply/prose.h"
#include "text/reply/syntax.h"

namespace tidepool {

class CallRun;
enum class CallStanding : uint8_t;

// Parts a reply into reasoning, answer and calls while it is written. However the text is cut, the pieces join into the
// same. Blanks around markup belong to the markup.
class ReplyParser {
 public:
  enum class Start : uint8_t {
    plain,      // there is no markup, as in a raw completion
    answer,     // it is not meant to reason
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
    bool streamed = true;          // if not, even a long call is held to its end, and is text if it fails
  };

  explicit ReplyParser(Options options);
  ~ReplyParser();
  ReplyParser(const ReplyParser&) = delete;
  ReplyParser& operator=(const ReplyParser&) = delete;

  // Takes whole characters.
  ReplyPieces push(std::string_view text);
  // `stopped` says that the model ended the reply itself.
  ReplyPieces finish(bool stopped);

  // The budget for reasoning is spent, so the words of any later thought are part of the answer.
  void allow_no_more_thought() { may_think_again_ = false; }

  bool reasoning() const { return state_ == State::reasoning; }
  bool answering() const;
  // Whether a stop string, the one call that was allowed, or a broken call has ended the reply.
  bool ended() const { return state_ == State::ended; }
  // Whether the last call failed after a part of it was passed on. Its arguments are then no whole object.
  bool broken() const { return broken_; }
  const std::optional<std::string>& stop_string() const { return stop_string_; }

 private:
  enum class State : uint8_t { start, reasoning, answer, verbatim, ended };
  // Where a stray tag counts as markup. The edges are the start of the answer and the end of a line.
  enum class TagPlace : uint8_t { edges, anywhere };

  // Each is a step, as Lookahead describes.
  void read_start(Lookahead ahead);
  void read_reasoning(Lookahead ahead);
  void read_answer(Lookahead ahead);
  bool read_stray_tag(Lookahead ahead);
  bool drop_tag(Lookahead ahead, TagPlace place);
  bool begin_calls(const Lookahead& ahead);
  void read_calls();

  std::optional<CallStanding> standing_of_call(const Lookahead& ahead) const;
  size_t position() const { return pushed_bytes_ - unread_.text.size(); }
  void read_all();
  void enter(State state);
  void write(std::string_view text);
  void write_answer(std::string_view text, Extent extent);

  Options options_;
  State state_;
  std::string buffer_;
  Unread unread_;  // its end
  size_t pushed_bytes_ = 0;
  bool stopped_ = false;  // by the model, and not by a limit
  ReplyPieces out_;

  bool drops_blanks_;   // those that follow markup
  std::string blanks_;  // held back, in case markup follows
  std::string maybe_stop_;
  std::optional<std::string> stop_string_;
  Prose prose_;                   // since the last markup
  bool quotes_markup_ = false;    // the answer has an opening tag as text, so closing tags are text too
  bool has_failed_call_ = false;  // which later calls may only be a part of
  std::unique_ptr<CallRun> run_;
  std::optional<size_t> no_call_at_;  // where that was tried last
  bool may_think_again_ = true;
  bool broken_ = false;
};

}  // namespace tidepool

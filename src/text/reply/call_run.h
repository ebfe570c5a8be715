#pragma once

#include <memory>
#include <string>
#include <vector>

#include "text/reply/call_reader.h"

namespace tidepool {

// What it takes for a call to count.
enum class CallStanding : uint8_t {
  sure,
  unopened,     // its opening tag is missing, so it counts only if the reply ends with it or a sure call follows
  only_closed,  // the same, and only if its closing tag is there
  quoted,       // it may only be spoken of, so it counts only if the reply ends with it
};

// Reads calls that follow each other, with the markup around them, and decides when each is passed on. A piece cannot
// be withdrawn, so a call is held until it is whole or long, and its last brace until it is known to be good.
class CallRun {
 public:
  enum class Result : uint8_t {
    more,
    done,
    text,    // the rest of what it has read is no call
    broken,  // a call has failed after a part of it was passed on
  };

  struct Options {
    CallSetting setting;
    CallStanding standing;
    bool one_call;
    size_t held_bytes;  // of a sure call's text, before it begins to stream
  };

  explicit CallRun(const Options& options) : options_(options), setting_(options.setting) {}

  // Takes what it can. Once the reply has ended, the result is never `more`.
  Result read(Unread& unread, ReplyPieces& out);

  bool sure() const { return options_.standing == CallStanding::sure; }
  int calls() const { return calls_; }  // that were passed on whole
  // What has been read of calls that were not passed on, as the model wrote it.
  const std::string& text() const { return text_; }
  // Whether it stands between the name and the end of a call.
  bool inside_call() const { return (state_ == State::call || state_ == State::end_of_call) && !call_->name().empty(); }

 private:
  enum class State : uint8_t { opening, call, end_of_call, between };

  Outcome step(Unread& unread, ReplyPieces& out);
  Outcome read_opening(Lookahead ahead);
  Outcome end_call(Lookahead ahead, ReplyPieces& out);
  Outcome read_between(Lookahead ahead, ReplyPieces& out);
  void hold_arguments(Extent extent);
  void pass_on(ReplyPieces& out);
  Result cut(Unread& unread, ReplyPieces& out);

  Options options_;
  CallSetting setting_;
  State state_ = State::opening;
  bool fenced_ = false;
  bool closed_ = false;  // by a tag, since the last call
  std::string text_;
  std::unique_ptr<CallReader> call_;  // the last one
  bool name_held_ = false;            // or passed on, like the next
  size_t arguments_held_ = 0;
  bool streams_ = false;
  ReplyPieces held_;  // in the pieces that they came in
  int held_calls_ = 0;
  int calls_ = 0;
};

}  // namespace tidepool

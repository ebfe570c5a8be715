#include "text/reply/reply_parser.h"

#include <algorithm>
#include <utility>

#include "text/reply/markers.h"

namespace tidepool {
namespace {

// With these, no reply takes time that grows with the square of its length.
constexpr size_t kLongText = 1024;
constexpr int kMaxLongRereads = 8;

}  // namespace

ReplyParser::ReplyParser(Options options)
    : options_(std::move(options)),
      call_tags_(call_tags(options_.syntax)),
      state_(options_.start == Start::either      ? State::start
             : options_.start == Start::reasoning ? State::reasoning
                                                  : State::answer),
      drops_blanks_(state_ == State::reasoning),
      may_be_bare_call_(!options_.tools.empty() && options_.syntax == CallSyntax::bare_json) {
  options_.stops.emplace_back(options_.spelled_end);
  std::erase(options_.stops, "");
}

ReplyPieces ReplyParser::push(std::string_view text) {
  buffer_.erase(0, buffer_.size() - unread_.size());
  unread_ = buffer_ += text;
  if (unread_.size() - text.size() < kLongText || !after_blanks(text).empty()) read_all();
  return std::exchange(out_, {});
}

ReplyPieces ReplyParser::finish(bool stopped) {
  whole_ = true;
  stopped_ = stopped;
  read_all();
  if (state_ != State::ended) write_answer(state_ == State::answer ? blanks_ : "", true);
  return std::exchange(out_, {});
}

void ReplyParser::read_all() {
  for (bool more = true; more;) {
    switch (state_) {
      case State::start:
        more = read_start();
        break;
      case State::reasoning:
        more = read_reasoning();
        break;
      case State::answer:
        more = read_answer();
        break;
      case State::call:
        more = continue_call();
        break;
      case State::after_call:
        more = read_after_call();
        break;
      case State::ended:
        more = false;
    }
  }
}

void ReplyParser::enter(State state, size_t markup_bytes) {
  state_ = state;
  unread_.remove_prefix(markup_bytes);
  blanks_.clear();
  drops_blanks_ = true;
}

bool ReplyParser::read_start() {
  const std::string_view text = after_blanks(unread_);
  if (text.starts_with(options_.think.open)) {
    enter(State::reasoning, unread_.size() - text.size() + options_.think.open.size());
  } else if (whole_ || !options_.think.open.starts_with(text)) {
    state_ = State::answer;
  }
  return state_ != State::start;
}

// Whether the unread text is nothing but calls: so far, or to their very end if it is `whole`.
bool ReplyParser::only_calls(bool whole) {
  using enum CallSyntax;
  const CallSyntax syntax = options_.syntax;
  const std::string_view start = syntax == xml        ? kFunctionOpen
                                 : syntax == gemma    ? kGemmaCall
                                 : syntax == arg_tags ? ""
                                                      : "{";
  const size_t overlap = std::max(call_tags_.close.size(), options_.think.close.size());
  for (std::string_view text; !(text = after_blanks(unread_.substr(calls_end_))).empty();) {
    if (!text.starts_with(call_tags_.open)) return !whole && call_tags_.open.starts_with(text);
    text = after_blanks(text.substr(call_tags_.open.size()));
    if (!may_start_with(text, start)) return false;
    const size_t from = std::max(unread_.size() - text.size(), call_searched_ - std::min(call_searched_, overlap));
    const size_t end = unread_.find(call_tags_.close, from);
    if (unread_.substr(0, end).find(options_.think.close, from) != std::string_view::npos) return false;
    call_searched_ = std::min(end, unread_.size());
    if (end == std::string_view::npos) return !whole;
    calls_end_ = end + call_tags_.close.size();
  }
  return true;
}

// A call that is merely discussed is reasoning. But if the model stops right after calls, it meant them.
bool ReplyParser::read_reasoning() {
  std::vector markers = {options_.think.close};
  if (tagged_calls() && call_tags_.open != kMistralCalls && !lists_calls(options_.syntax))
    markers.push_back(call_tags_.open);
  const MarkerPlace place = find_marker(unread_, markers, whole_);
  write(ReplyPiece::Kind::reasoning, unread_.substr(0, place.at));
  unread_.remove_prefix(place.at);
  if (place.marker == options_.think.close) {
    enter(State::answer, options_.think.close.size());
  } else if (!place.found() || (!whole_ && only_calls(false))) {
    return false;
  } else if (stopped_ && only_calls(true)) {
    enter(State::answer, 0);
  } else {
    const size_t passed = std::max(calls_end_, call_tags_.open.size());
    write(ReplyPiece::Kind::reasoning, unread_.substr(0, passed));
    unread_.remove_prefix(passed);
  }
  calls_end_ = call_searched_ = 0;
  return true;
}

bool ReplyParser::read_answer() {
  if (may_be_bare_call_ && !after_blanks(unread_).empty()) {
    may_be_bare_call_ = false;
    if (after_blanks(unread_).front() == '{') {
      open_call(0);
      return true;
    }
  }
  const MarkerPlace place = find_marker(unread_, std::span(&call_tags_.open, tagged_calls() ? 1 : 0), whole_);
  write(ReplyPiece::Kind::answer, unread_.substr(0, place.at));
  unread_.remove_prefix(place.at);
  if (!place.found() || ended()) return false;
  open_call(call_tags_.open.size());
  return true;
}

void ReplyParser::open_call(size_t markup_bytes) {
  call_ = read_call(options_.syntax, options_.tools);
  call_so_far_ = unread_.substr(0, markup_bytes);
  unread_.remove_prefix(markup_bytes);
  state_ = State::call;
}

bool ReplyParser::continue_call() {
  const bool was_named = call_->named();
  ReplyPieces pieces;
  std::string_view rest = unread_;
  const CallReader::Result result = call_->read(rest, pieces);
  if (result == CallReader::Result::more && stopped_ && call_->named()) call_->close(rest, pieces);
  if (!call_->named()) call_so_far_.append(unread_, 0, unread_.size() - rest.size());
  unread_ = rest;

  if (call_->named() && !was_named) write_answer({}, true);
  if (ended()) return false;
  for (const ReplyPiece& piece : pieces) add_piece(out_, piece.kind, piece.text);
  if (result == CallReader::Result::done) {
    enter(options_.one_call ? State::ended : State::after_call, 0);
  } else if (result == CallReader::Result::not_a_call || (stopped_ && !call_->named())) {
    give_up_call();
  }
  return state_ != State::call;
}

// What looked like the opening of a call is text after all, and what follows it is read afresh.
void ReplyParser::give_up_call() {
  size_t opening = call_so_far_.starts_with(call_tags_.open) ? call_tags_.open.size() : 0;
  if (call_so_far_.size() > kLongText && ++long_rereads_ > kMaxLongRereads) opening = call_so_far_.size();
  unread_ = buffer_ = call_so_far_.substr(opening).append(unread_);
  state_ = State::answer;
  write(ReplyPiece::Kind::answer, std::string_view(call_so_far_).substr(0, opening));
}

bool ReplyParser::read_after_call() {
  // Models sometimes write a brace too many.
  unread_.remove_prefix(std::min(unread_.find_first_not_of(" \t\r\n}"), unread_.size()));
  if (unread_.empty() || (call_tags_.close.starts_with(unread_) && unread_ != call_tags_.close)) return false;
  if (lists_calls(options_.syntax) && unread_.front() == ',') {
    open_call(1);
    return true;
  }
  enter(State::answer, unread_.starts_with(call_tags_.close) ? call_tags_.close.size() : 0);
  return true;
}

void ReplyParser::write(ReplyPiece::Kind kind, std::string_view text) {
  if (drops_blanks_) text = after_blanks(text);
  if (text.empty()) return;
  drops_blanks_ = false;
  // Without tools, no markup can follow the answer.
  const bool holds = kind == ReplyPiece::Kind::reasoning || !options_.tools.empty();
  const size_t end = holds ? text.find_last_not_of(kBlanks) + 1 : text.size();
  const std::string ready = end > 0 ? std::exchange(blanks_, {}).append(text, 0, end) : std::string();
  blanks_ += text.substr(end);
  kind == ReplyPiece::Kind::answer ? write_answer(ready, false) : add_piece(out_, kind, ready);
}

void ReplyParser::write_answer(std::string_view text, bool whole) {
  maybe_stop_ += text;
  const MarkerPlace stop = find_marker(maybe_stop_, options_.stops, whole);
  add_piece(out_, ReplyPiece::Kind::answer, std::string_view(maybe_stop_).substr(0, stop.at));
  maybe_stop_.erase(0, stop.at);
  if (!stop.found()) return;
  if (stop.marker != options_.spelled_end) stop_string_ = stop.marker;
  state_ = State::ended;
}

}  // namespace tidepool

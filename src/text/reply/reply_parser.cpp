#include "text/reply/reply_parser.h"

#include <utility>

#include "text/reply/markers.h"

namespace tidepool {
namespace {

// Whether the text is nothing but calls: so far, or to their very end if it is `whole`.
bool only_calls(std::string_view text, bool whole) {
  for (; !text.empty(); text = after_blanks(text)) {
    if (!text.starts_with(kCallOpen)) return !whole && kCallOpen.starts_with(text);
    text = after_blanks(text.substr(kCallOpen.size()));
    if (!may_start_with(text, "{") && !may_start_with(text, kFunctionOpen)) return false;
    const size_t end = text.find(kCallClose);
    if (text.substr(0, end).find(kThinkClose) != std::string_view::npos) return false;
    if (end == std::string_view::npos) return !whole;
    text.remove_prefix(end + kCallClose.size());
  }
  return true;
}

}  // namespace

ReplyParser::ReplyParser(Options options)
    : options_(std::move(options)),
      state_(options_.start == Start::either      ? State::start
             : options_.start == Start::reasoning ? State::reasoning
                                                  : State::answer),
      drops_blanks_(state_ == State::reasoning),
      may_be_bare_call_(!options_.tools.empty() && options_.syntax == CallSyntax::bare_json) {
  std::erase(options_.stops, "");
}

ReplyPieces ReplyParser::push(std::string_view text) {
  unread_ += text;
  read_all();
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
        more = read_call();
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
  unread_.erase(0, markup_bytes);
  blanks_.clear();
  drops_blanks_ = true;
}

bool ReplyParser::read_start() {
  const std::string_view text = after_blanks(unread_);
  if (text.starts_with(kThinkOpen)) {
    enter(State::reasoning, unread_.size() - text.size() + kThinkOpen.size());
  } else if (whole_ || !kThinkOpen.starts_with(text)) {
    state_ = State::answer;
  }
  return state_ != State::start;
}

// A call that is merely discussed is reasoning. But if the model stops right after calls, it meant them.
bool ReplyParser::read_reasoning() {
  const std::vector markers = tagged_calls() ? std::vector{kThinkClose, kCallOpen} : std::vector{kThinkClose};
  const MarkerPlace place = find_marker(unread_, markers, whole_);
  write(ReplyPiece::Kind::reasoning, std::string_view(unread_).substr(0, place.at));
  unread_.erase(0, place.at);
  if (place.marker == kThinkClose) {
    enter(State::answer, kThinkClose.size());
  } else if (!place.found() || (!whole_ && only_calls(unread_, false))) {
    return false;
  } else if (stopped_ && only_calls(unread_, true)) {
    enter(State::answer, 0);
  } else {
    write(ReplyPiece::Kind::reasoning, kCallOpen);
    unread_.erase(0, kCallOpen.size());
  }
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
  const MarkerPlace place = find_marker(unread_, std::span(&kCallOpen, tagged_calls() ? 1 : 0), whole_);
  write(ReplyPiece::Kind::answer, std::string_view(unread_).substr(0, place.at));
  unread_.erase(0, place.at);
  if (!place.found() || ended()) return false;
  open_call(kCallOpen.size());
  return true;
}

void ReplyParser::open_call(size_t markup_bytes) {
  call_ = options_.syntax == CallSyntax::xml ? read_xml_call(options_.tools)
                                             : read_json_call(options_.tools, options_.syntax == CallSyntax::bare_json);
  call_so_far_ = unread_.substr(0, markup_bytes);
  unread_.erase(0, markup_bytes);
  state_ = State::call;
}

bool ReplyParser::read_call() {
  const bool was_named = call_->named();
  ReplyPieces pieces;
  std::string_view rest = unread_;
  const CallReader::Result result = call_->read(rest, pieces);
  if (result == CallReader::Result::more && stopped_ && call_->named()) call_->close(rest, pieces);
  if (!call_->named()) call_so_far_.append(unread_, 0, unread_.size() - rest.size());
  unread_.erase(0, unread_.size() - rest.size());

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
  const size_t opening = call_so_far_.starts_with(kCallOpen) ? kCallOpen.size() : 0;
  unread_.insert(0, call_so_far_, opening);
  state_ = State::answer;
  write(ReplyPiece::Kind::answer, std::string_view(call_so_far_).substr(0, opening));
}

bool ReplyParser::read_after_call() {
  // Models sometimes write a brace too many.
  unread_.erase(0, unread_.find_first_not_of(" \t\r\n}"));
  if (kCallClose.starts_with(unread_) && unread_.size() < kCallClose.size()) return false;
  enter(State::answer, unread_.starts_with(kCallClose) ? kCallClose.size() : 0);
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
  stop_string_ = stop.marker;
  state_ = State::ended;
}

}  // namespace tidepool

#include "text/reply/call_run.h"

#include <iterator>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/json_parser.h"
#include "text/reply/call_marks.h"

namespace tidepool {
namespace {

// Such arguments would be refused when the client sends them back with the next request.
bool exceeds_limits(std::string_view arguments) {
  try {
    parse_json<nlohmann::json>(arguments, {.keys = kMostOrderedKeys});
    return false;
  } catch (const JsonError& error) {
    return error.cause == JsonError::Cause::limit;
  }
}

}  // namespace

CallRun::Result CallRun::read(Unread& unread, ReplyPieces& out) {
  const Outcome outcome = read_steps(unread, [&] {
    const std::string_view before = unread.text;
    const bool is_markup = sure() && state_ == State::between;
    const Outcome result = step(unread, out);
    if (!is_markup) text_ += before.substr(0, before.size() - unread.text.size());
    return result;
  });
  if (outcome == Outcome::done) return Result::done;
  if (outcome == Outcome::more && unread.end == Unread::End::cut) return cut(unread, out);
  if (inside_call()) {
    hold_arguments(Extent::partial);
    streams_ |= sure() && text_.size() > options_.held_bytes;
    if (streams_) pass_on(out);
  }
  return outcome == Outcome::more ? Result::more : streams_ ? Result::broken : Result::text;
}

Outcome CallRun::step(Unread& unread, ReplyPieces& out) {
  const Lookahead ahead(unread);
  if (state_ == State::opening) return read_opening(ahead);
  if (state_ == State::end_of_call) return end_call(ahead, out);
  if (state_ == State::between) return read_between(ahead, out);
  const Outcome outcome = call_->step(unread);
  if (outcome == Outcome::done) state_ = State::end_of_call;
  return outcome == Outcome::failed ? outcome : Outcome::more;
}

Outcome CallRun::read_opening(Lookahead ahead) {
  constexpr std::array kStandIns = {"<tools>", "<function_call>", "<|python_tag|>"};
  if (ahead.skip_blanks() || ahead.take_any(kStandIns)) return ahead.pass();
  if (Lookahead past = ahead; past.take_any(kCallOpenings)) {
    // Another syntax's tag vouches for nothing.
    const bool own = ahead.sees(call_tags(setting_.syntax).open) && setting_.syntax != CallSyntax::bare_json;
    if (past.commit()) setting_.wrapped |= own;
    return Outcome::more;
  }
  if (!fenced_ && ahead.take(kFence)) {
    ahead.take_while(in_word);
    if (ahead.commit()) fenced_ = true;
    return Outcome::more;
  }
  if (Lookahead past = ahead; !setting_.listed && past.take("[") && (past.skip_blanks(), past.sees("{"))) {
    if (past.commit()) setting_.listed = true;
    return Outcome::more;
  }
  std::unique_ptr<CallReader> call = begin_call(ahead, setting_);
  if (!call) return Outcome::failed;
  if (!ahead.commit()) return Outcome::more;
  call_ = std::move(call);
  name_held_ = closed_ = false;
  arguments_held_ = 0;
  state_ = State::call;
  return Outcome::more;
}

// If a literal goes on after its last bracket, that was not its end.
Outcome CallRun::end_call(Lookahead ahead, ReplyPieces& out) {
  const ValueWriter& arguments = call_->arguments();
  const bool spare_brace = ahead.take_all(" \t\r\n}])").find('}') != std::string_view::npos;
  if (ahead.take(",")) {
    ahead.skip_blanks();
    Lookahead inside = ahead;
    const bool call_follows = inside.take("{") ? setting_.syntax != CallSyntax::gemma : ahead.sees(kGemmaCall);
    if (!call_follows && !ahead.sees("]") && !at_call_border(ahead)) return Outcome::failed;
  }
  if (ahead.sees_one_of("\"'") || ahead.sees(kGemmaQuote) || (spare_brace && arguments.has_stray_key()))
    return Outcome::failed;
  if (ahead.starved()) return Outcome::more;
  if (!sure() && setting_.find(call_->name()) == nullptr) return Outcome::failed;
  if (exceeds_limits(arguments.json())) return Outcome::failed;
  hold_arguments(Extent::whole);
  ++held_calls_;
  streams_ = false;
  state_ = State::between;
  if (!sure()) return Outcome::more;
  pass_on(out);
  return options_.one_call ? Outcome::done : Outcome::more;
}

Outcome CallRun::read_between(Lookahead ahead, ReplyPieces& out) {
  if (!ahead.take_all(" \t\r\n})").empty() || ahead.take_any(kFunctionClosings) || take_value_closing(ahead))
    return ahead.pass();
  const bool ends_list = ahead.take("]");
  const bool ends_wrapper = !ends_list && ahead.take_any(kCallClosings);
  const bool ends_fence = !ends_list && !ends_wrapper && fenced_ && ahead.take(kFence);
  if (ends_list || ends_wrapper || ends_fence) {
    if (!ahead.commit()) return Outcome::more;
    setting_.listed &= !ends_list;
    setting_.wrapped &= !ends_wrapper && !(ends_list && lists_calls(setting_.syntax));
    closed_ |= ends_wrapper;
    fenced_ &= !ends_fence;
    return Outcome::more;
  }

  Lookahead next = ahead;
  const bool separated = next.take(",") || next.take(";");
  next.skip_blanks();
  const bool opened = next.sees(call_tags(setting_.syntax).open);
  const bool may_continue = !sure() || setting_.syntax == CallSyntax::bare_json ||
                            (setting_.wrapped && (setting_.syntax != CallSyntax::named_json || setting_.listed));
  Lookahead head = next;
  const bool continues = opened || (may_continue && ((!sure() && next.sees(kFence)) || next.sees("<|python_tag|>") ||
                                                     begin_call(head, setting_) != nullptr));
  const bool ends = next.at_end();
  if (separated && !continues && (ends || next.sees("]") || at_call_border(next))) return next.pass();
  if (!(continues ? next : ahead).commit()) return Outcome::more;
  if (options_.standing == CallStanding::only_closed && closed_) options_.standing = CallStanding::unopened;
  if (ends ? options_.standing != CallStanding::only_closed : opened && options_.standing == CallStanding::unopened) {
    options_.standing = CallStanding::sure;
    pass_on(out);
    if (options_.one_call) return Outcome::done;
  }
  if (!continues) return sure() ? Outcome::done : Outcome::failed;
  state_ = State::opening;
  return Outcome::more;
}

void CallRun::hold_arguments(Extent extent) {
  if (options_.one_call && held_calls_ > 0) return;
  if (!std::exchange(name_held_, true)) held_.push_back({ReplyPiece::Kind::call, call_->name()});
  std::string_view json = call_->arguments().json();
  if (extent == Extent::partial && json.ends_with('}')) json.remove_suffix(1);
  if (json.size() <= arguments_held_) return;
  held_.push_back({ReplyPiece::Kind::arguments, std::string(json.substr(arguments_held_))});
  arguments_held_ = json.size();
}

void CallRun::pass_on(ReplyPieces& out) {
  std::ranges::move(held_, std::back_inserter(out));
  held_.clear();
  calls_ += std::exchange(held_calls_, 0);
  if (state_ == State::between) text_.clear();
}

// The client hears that the reply was cut short, so it gets the call as far as it has come, and no markup.
CallRun::Result CallRun::cut(Unread& unread, ReplyPieces& out) {
  if (!sure() || (!inside_call() && state_ != State::between && !setting_.wrapped)) return Result::text;
  if (inside_call()) hold_arguments(Extent::whole);
  pass_on(out);
  unread.text = unread.text.substr(unread.text.size());
  return Result::done;
}

}  // namespace tidepool

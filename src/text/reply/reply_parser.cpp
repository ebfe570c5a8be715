#include "text/reply/reply_parser.h"

#include <algorithm>
#include <utility>

#include "text/reply/call_marks.h"
#include "text/reply/call_run.h"

namespace tidepool {
namespace {

// Nobody can use a call before its end, so little is lost by holding a short one, and it can still go back as text.
constexpr size_t kHeldCallBytes = 512;

constexpr std::string_view kChannelOpen = "<|channel>";
constexpr Tags kGraniteAnswer{"<response>", "</response>"};  // after a thought

// Whether a sentence goes on after a tag, as in "</think> ends a thought".
bool sentence_goes_on(Lookahead ahead) {
  return ahead.take(" ") ? ahead.peek() >= 'a' && ahead.peek() <= 'z' : ahead.sees_one_of("`\"'),");
}

}  // namespace

ReplyParser::ReplyParser(Options options)
    : options_(std::move(options)),
      state_(options_.start == Start::plain       ? State::verbatim
             : options_.start == Start::reasoning ? State::reasoning
                                                  : State::start),
      drops_blanks_(state_ == State::reasoning) {
  options_.stops.emplace_back(options_.spelled_end);
  std::erase(options_.stops, "");
}

ReplyParser::~ReplyParser() = default;

bool ReplyParser::answering() const { return !reasoning() && !ended() && !(run_ && run_->sure()); }

// In slices, so that the unread text is always short.
ReplyPieces ReplyParser::push(std::string_view text) {
  while (!text.empty() && !ended()) {
    size_t size = std::min(text.size(), Lookahead::kReach);
    while (size < text.size() && (text[size] & 0xc0) == 0x80) ++size;
    buffer_.erase(0, buffer_.size() - unread_.text.size());
    unread_.text = buffer_ += text.substr(0, size);
    pushed_bytes_ += size;
    text.remove_prefix(size);
    read_all();
  }
  return std::exchange(out_, {});
}

ReplyPieces ReplyParser::finish(bool stopped) {
  unread_.end = Unread::End::stopped;
  stopped_ = stopped;
  read_all();
  if (!ended()) write_answer(reasoning() ? "" : blanks_, Extent::whole);
  return std::exchange(out_, {});
}

void ReplyParser::read_all() {
  read_steps(unread_, [&] {
    if (ended() || (!run_ && unread_.text.empty())) return Outcome::done;
    const Lookahead ahead(unread_);
    if (run_) {
      read_calls();
    } else if (state_ == State::start) {
      read_start(ahead);
    } else if (state_ == State::reasoning) {
      read_reasoning(ahead);
    } else if (state_ == State::answer) {
      read_answer(ahead);
    } else {
      write_answer(std::exchange(blanks_, {}).append(std::exchange(unread_.text, {})), Extent::partial);
    }
    return Outcome::more;
  });
}

void ReplyParser::enter(State state) {
  state_ = state;
  blanks_.clear();
  drops_blanks_ = true;
  prose_ = {};
}

// A model may think, or end a thought, even when it was told not to.
void ReplyParser::read_start(Lookahead ahead) {
  ahead.skip_blanks();
  const bool may_think = options_.start == Start::either || !options_.verbatim_answer;
  if (may_think && ahead.take(options_.think.open)) {
    if (ahead.commit()) enter(State::reasoning);
    return;
  }
  const bool ends_thought = !options_.verbatim_answer && ahead.take(options_.think.close) && !sentence_goes_on(ahead);
  if (ahead.starved()) return;
  state_ = State::answer;
  if (ends_thought && ahead.commit()) enter(State::answer);
}

void ReplyParser::read_reasoning(Lookahead ahead) {
  const bool closes = ahead.take(options_.think.close);
  if (closes || (prose_.is_empty() && ahead.take(options_.think.open))) {
    if (ahead.commit()) enter(closes ? State::answer : State::reasoning);
  } else if (!begin_calls(ahead)) {
    const std::string_view character = ahead.take_character();
    if (ahead.commit()) write(character);
  }
}

void ReplyParser::read_answer(Lookahead ahead) {
  const bool tag = !options_.verbatim_answer && ahead.sees_one_of("<[");
  if ((tag && read_stray_tag(ahead)) || begin_calls(ahead)) return;
  if (options_.verbatim_answer && !ahead.sees_one_of(kBlanks)) {
    if (!ahead.starved()) state_ = State::verbatim;
    return;
  }
  const std::array openings = {options_.think.open, kFunctionOpen.substr(0, kFunctionOpen.size() - 1),
                               kParameterTags.open, kArgKeyTags.open};
  const bool opens = tag && (ahead.sees_any(openings) || ahead.sees_any(kCallOpenings));
  const std::string_view character = ahead.take_character();
  if (!ahead.commit()) return;
  quotes_markup_ |= opens;
  write(character);
}

// Drops a closing tag that closes nothing, or an empty thought, and follows the model into a late one.
bool ReplyParser::read_stray_tag(Lookahead ahead) {
  if (prose_.mentions() || ahead.sees_any(options_.stops)) return false;
  const bool channels = options_.think.open.starts_with(kChannelOpen);
  const TagPlace think_place = channels ? TagPlace::anywhere : TagPlace::edges;
  if (options_.syntax == CallSyntax::granite &&
      ahead.take(prose_.is_empty() ? kGraniteAnswer.open : kGraniteAnswer.close))
    return drop_tag(ahead, TagPlace::edges);
  if (ahead.take(options_.think.open)) {
    if (sentence_goes_on(ahead) && !prose_.is_empty()) return false;
    Lookahead end = ahead;
    end.skip_blanks();
    if (!end.take(options_.think.close)) {
      if (!may_think_again_) return drop_tag(ahead, think_place);
      if (!(prose_.is_empty() || channels) || !ahead.commit()) return false;
      write_answer(prose_.is_empty() ? "" : blanks_, Extent::whole);
      if (!ended()) enter(State::reasoning);
      return true;
    }
    ahead = end;
  } else if (!ahead.take(options_.think.close) && !(channels && ahead.take(kChannelOpen))) {
    return !options_.tools.empty() &&
           (ahead.take_any(kCallClosings) || ahead.take(kFunctionClosings.front()) || take_value_closing(ahead)) &&
           drop_tag(ahead, TagPlace::edges);
  }
  return drop_tag(ahead, think_place);
}

// `ahead` stands past the tag.
bool ReplyParser::drop_tag(Lookahead ahead, TagPlace place) {
  if (quotes_markup_ || (prose_.after_blank() && sentence_goes_on(ahead))) return false;
  Lookahead next = ahead;
  const bool ends_line = next.take_all(kBlanks).find('\n') != std::string_view::npos || next.sees("<");
  const bool ends_reply = next.at_end();
  if (!ends_line && !ends_reply && !prose_.is_empty() && place == TagPlace::edges) return false;
  if (!(ends_reply || prose_.at_line_start() ? next : ahead).commit()) return false;
  if (ends_reply || prose_.is_empty()) blanks_.clear();
  return true;
}

std::optional<CallStanding> ReplyParser::standing_of_call(const Lookahead& ahead) const {
  const CallSyntax syntax = options_.syntax;
  const bool begins_answer = !reasoning() && prose_.is_empty();
  const bool quoted = reasoning() || has_failed_call_ || prose_.mentions();
  if (syntax == CallSyntax::bare_json ? begins_answer && ahead.sees("{") : ahead.sees(call_tags(syntax).open))
    return quoted ? CallStanding::quoted : CallStanding::sure;
  if ((options_.verbatim_answer && !reasoning()) || prose_.mentions()) return {};

  const auto names_tool = [&](const Tool& tool) { return ahead.sees(tool.name); };
  const bool starts_with_name = syntax == CallSyntax::arg_tags || syntax == CallSyntax::named_json;
  if (ahead.sees(kFunctionOpen) || ahead.sees_any(kCallOpenings) ||
      (begins_answer && (ahead.sees_one_of("{[<") || ahead.sees(kFence))) ||
      (!prose_.inside_word() && ((syntax == CallSyntax::gemma && ahead.sees(kGemmaCall)) ||
                                 (starts_with_name && std::ranges::any_of(options_.tools, names_tool))))) {
    return quoted ? CallStanding::quoted : CallStanding::unopened;
  }
  if (!quoted && call_tags(syntax).close == kCallTags.close && ahead.sees("{")) return CallStanding::only_closed;
  return {};
}

bool ReplyParser::begin_calls(const Lookahead& ahead) {
  if (options_.tools.empty() || no_call_at_ == position()) return false;
  const std::optional<CallStanding> standing = standing_of_call(ahead);
  if (!standing || ahead.starved()) return false;
  run_ = std::make_unique<CallRun>(CallRun::Options{
      {options_.syntax, options_.tools}, *standing, options_.one_call, options_.streamed ? kHeldCallBytes : SIZE_MAX});
  return true;
}

void ReplyParser::read_calls() {
  Unread part = unread_;
  if (part.end != Unread::End::open && !stopped_) part.end = Unread::End::cut;
  if (reasoning()) {
    const Extent extent = part.end == Unread::End::open ? Extent::partial : Extent::whole;
    const MarkerPlace end = find_marker(part.text, std::array{options_.think.close}, extent);
    part.text = part.text.substr(0, end.at);
    if (end.found()) part.end = Unread::End::cut;
  }
  const size_t size = part.text.size();
  ReplyPieces pieces;
  const CallRun::Result result = run_->read(part, pieces);
  unread_.text.remove_prefix(size - part.text.size());
  unread_.starved = result == CallRun::Result::more;
  if (!pieces.empty()) {
    write_answer({}, Extent::whole);
    if (ended()) return;
    enter(State::answer);
    std::ranges::move(pieces, std::back_inserter(out_));
  }
  if (result == CallRun::Result::more) return;

  broken_ = result == CallRun::Result::broken;
  if (broken_ || (options_.one_call && run_->calls() > 0)) {
    state_ = State::ended;
  } else if (result == CallRun::Result::text) {
    has_failed_call_ |= !reasoning() && run_->inside_call();
    quotes_markup_ |= !reasoning() && run_->text().find('<') != std::string::npos;
    if (run_->text().empty()) no_call_at_ = position();
    write(run_->text());
  }
  run_.reset();
}

void ReplyParser::write(std::string_view text) {
  if (drops_blanks_) text = after_blanks(text);
  if (text.empty()) return;
  drops_blanks_ = false;
  prose_.add(text);
  // Without tools, markup seldom follows the answer.
  const bool holds = reasoning() || !options_.tools.empty();
  const size_t end = holds ? text.find_last_not_of(kBlanks) + 1 : text.size();
  const std::string ready = end > 0 ? std::exchange(blanks_, {}).append(text, 0, end) : std::string();
  blanks_ += text.substr(end);
  reasoning() ? add_piece(out_, ReplyPiece::Kind::reasoning, ready) : write_answer(ready, Extent::partial);
}

void ReplyParser::write_answer(std::string_view text, Extent extent) {
  maybe_stop_ += text;
  const MarkerPlace stop = find_marker(maybe_stop_, options_.stops, extent);
  add_piece(out_, ReplyPiece::Kind::answer, std::string_view(maybe_stop_).substr(0, stop.at));
  maybe_stop_.erase(0, stop.at);
  if (!stop.found()) return;
  if (stop.marker != options_.spelled_end) stop_string_ = stop.marker;
  state_ = State::ended;
}

}  // namespace tidepool

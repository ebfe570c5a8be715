#include "text/schema/matcher.h"

#include <algorithm>
#include <tuple>

#include "base/json.h"
#include "text/schema/validator.h"

namespace tidepool::schema {
namespace {

using Mode = Thread::Mode;

constexpr size_t kMostThreads = 2048;
constexpr int64_t kMostTrialSteps = 100'000;  // a few milliseconds
constexpr int64_t kMostAcceptSteps = 10 * kMostTrialSteps;
constexpr int64_t kMostTrialMoves = 1'000'000;  // some tens of milliseconds
constexpr size_t kFewThreads = 4;
constexpr int kMovesPerNumber = 16;
constexpr int kMovesPerExponent = 2048;  // since hundreds of them may be tried
// A model that may write blanks for ever sometimes does.
constexpr uint32_t kMostBlanks = 32;
constexpr uint32_t kMostIndent = 4;  // more, for each level
constexpr uint32_t kMostBlanksAfterKey = 4;

bool is_blank(int byte) { return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r'; }

// How much of `marker` has been seen after this byte.
uint32_t seen_of(std::string_view marker, uint32_t seen, int byte) {
  return byte == marker[seen] ? seen + 1 : byte == marker.front() ? 1 : 0;
}

// Templates that put values between tags often spell them as Python does.
std::string_view spelling_of(const Json& constant, bool python) {
  if (constant.is_null()) return python ? "None" : "null";
  return constant.get<bool>() ? (python ? "True" : "true") : (python ? "False" : "false");
}

}  // namespace

Matcher::Matcher(const Layout& layout, Shapes& shapes) : layout_(&layout), shapes_(&shapes) { enter_part(0); }

bool Matcher::accept(std::string_view bytes) {
  steps_ = kMostAcceptSteps;
  moves_ = 10 * kMostTrialMoves;
  for (const char byte : bytes) {
    text_ += byte;
    const size_t before = threads_.size();
    step_all(0, before, static_cast<uint8_t>(byte));
    threads_.erase(threads_.begin(), threads_.begin() + static_cast<ptrdiff_t>(before));
  }
  return !threads_.empty();
}

bool Matcher::step_all(size_t first, size_t end, int byte) {
  const size_t before = threads_.size();
  ended_value_ = false;
  last_check_ = {};
  for (size_t i = first; i < end && threads_.size() - before < kMostThreads; ++i) {
    if (--moves_ < 0 && i >= first + kFewThreads) break;
    const Thread& thread = threads_[i];
    if (thread.owed.empty() || byte == static_cast<uint8_t>(thread.owed.front())) step(thread, byte);
  }
  if (ended_value_ && threads_.size() > before + 1) merge_threads(before);
  return threads_.size() > before;
}

// Readings of a value that has ended have the same future.
void Matcher::merge_threads(size_t first) {
  const auto future = [&](const Thread& thread) {
    const Frame* frame = thread.frame == kNoFrame ? nullptr : &frames_[thread.frame];
    return std::tuple(thread.part, frame != nullptr ? frame->parent : -2, frame != nullptr ? frame->shape : nullptr,
                      thread.mode, thread.owed, thread.shape, thread.quoting, thread.begin, thread.count);
  };
  const std::span fresh = std::span(threads_).subspan(first);
  std::ranges::sort(fresh, {}, future);
  const auto alike = [&](const Thread& a, const Thread& b) { return future(a) == future(b); };
  threads_.resize(first + (std::unique(fresh.begin(), fresh.end(), alike) - fresh.begin()));
}

void Matcher::step(Thread thread, int byte) {
  if (!thread.owed.empty()) {
    thread.owed.remove_prefix(1);
    return go_on(thread);
  }
  if (thread.mode == Mode::in_part) return step_part(thread, byte);
  if (thread.mode == Mode::number) return step_number(thread, byte);
  if (byte == kEnd) return;
  if (thread.mode == Mode::key || thread.mode == Mode::string) return step_text(thread, byte);
  step_between(thread, byte);
}

void Matcher::step_part(Thread thread, int byte) {
  const Part& current = part(thread);
  if (byte == kEnd) {
    if (current.kind != Part::Kind::run) threads_.push_back(thread);
  } else if (current.kind == Part::Kind::prose) {
    thread.count = seen_of(current.text, thread.count, byte);
    thread.count == current.text.size() ? go_to(Mode::after_part, thread, kNoFrame) : threads_.push_back(thread);
  } else if (current.text.find(static_cast<char>(byte)) != std::string::npos) {
    if (++thread.count < current.count.most) threads_.push_back(thread);
    if (thread.count >= current.count.least) go_to(Mode::after_part, thread, kNoFrame);
  }
}

// Between keys and values.
void Matcher::step_between(Thread thread, int byte) {
  if (is_blank(byte)) {
    if (thread.frame == kNoFrame) return;
    const uint32_t most =
        thread.mode == Mode::after_key ? kMostBlanksAfterKey : kMostBlanks + kMostIndent * frames_[thread.frame].depth;
    if (++thread.count <= most) go_on(thread);
    return;
  }
  if (thread.mode == Mode::value) return begin_value(thread, byte);

  const Frame frame = frames_[thread.frame];
  const Marks& marks = marks_of(frame.notation);
  const bool array = frame.shape->type == kArray;
  const auto mark = [&](std::string_view text, Mode mode) {
    if (byte == text.front()) go_to(mode, thread, thread.frame, text.substr(1));
  };
  if (thread.mode == Mode::after_key) return mark(marks.value_open, Mode::value);
  if (thread.mode == Mode::after_value) {
    if (marks.tagged) return mark(marks.string->close, Mode::item);
    if (byte == ',' && can_add(frame)) mark(",", Mode::item);
  } else if (array || byte == marks.key_open.front()) {
    if (can_add(frame)) array ? begin_value(thread, byte) : mark(marks.key_open, Mode::key_start);
  }

  const std::string_view close = array ? "]" : marks.close;
  const bool after_comma = thread.mode == Mode::item && !marks.tagged && frame.count > 0;
  if (byte == close.front() && !after_comma && frame.count >= frame.shape->count.least &&
      frame.required == frame.shape->required_count)
    end_value(thread, frame.parent, {.shape = frame.shape, .last_child = frame.last}, close.substr(1));
}

void Matcher::step_text(Thread thread, uint8_t byte) {
  const Quoting& quoting = *thread.quoting;
  const TextRule& rule = thread.shape->text;
  if (thread.count == quoting.close.size()) {
    if (kAfterClose.find(static_cast<char>(byte)) != std::string_view::npos) return;
    if (byte != ' ') thread.count = 0;
  } else if (thread.text.reader.idle()) {
    if (quoting.own_lines && byte == '\n') {
      if (thread.text.length == 0 && !std::exchange(thread.past_line_end, true)) {
        ++thread.begin;
        return threads_.push_back(thread);
      }
      end_text(thread, quoting.close);
    }
    if (byte == quoting.close.front() && !(quoting.own_lines && thread.text.length > 0 && text_.end()[-2] == '\n'))
      end_text(thread, quoting.close.substr(1));
    thread.count = seen_of(quoting.close, thread.count, byte);
    if ((thread.count == quoting.close.size() && !quoting.quotable) || (quoting.escapes && byte < ' ')) return;
    if (!rule.words && quoting.banned.find(static_cast<char>(byte)) != std::string_view::npos) return;
  }
  if (!rule.advance(thread.text, byte, quoting.escapes)) return;
  if (rule.words && thread.frame != kNoFrame &&
      !has_unused(frames_[thread.frame], *thread.shape, thread.text.first_word, thread.text.end_word))
    return;
  threads_.push_back(thread);
}

// Only the byte after a number tells that it has ended.
void Matcher::step_number(const Thread& thread, int byte) {
  const std::string_view text = std::string_view(text_).substr(thread.begin);
  if ((byte >= '0' && byte <= '9') || byte == '.' || byte == 'e' || byte == 'E' || byte == '+' || byte == '-') {
    moves_ -= text.find_first_of("eE") == std::string_view::npos ? kMovesPerNumber : kMovesPerExponent;
    if (thread.shape->number.admits_start(text)) threads_.push_back(thread);
    return;
  }
  if (!is_blank(byte) && byte != ',' && byte != ']' && byte != '}' && byte != '<' && byte != kEnd) return;
  if (!thread.shape->number.admits(text.substr(0, text.size() - 1))) return;
  const auto first = static_cast<ptrdiff_t>(threads_.size());
  end_value(thread, thread.frame, {thread.shape, thread.begin, static_cast<uint32_t>(text_.size() - 1)}, {});
  const auto end = static_cast<ptrdiff_t>(threads_.size());
  for (ptrdiff_t i = first; i < end; ++i) {
    if (threads_[i].owed.empty() || byte == threads_[i].owed.front()) step(threads_[i], byte);
  }
  threads_.erase(threads_.begin() + first, threads_.begin() + end);
}

// Keeps the thread, and starts what begins there without a mark of its own.
void Matcher::go_on(const Thread& thread) {
  if (!thread.owed.empty()) return threads_.push_back(thread);
  if (thread.mode == Mode::after_part) {
    for (const int next : part(thread).next) enter_part(next);
    return;
  }
  const Marks& marks = marks_of(notation(thread));
  if (thread.mode == Mode::key_start) return begin_keys(thread, *marks.key);
  if (thread.mode == Mode::item && notation(thread) == Notation::gemma &&
      frames_[thread.frame].shape->type == kObject && can_add(frames_[thread.frame]))
    begin_keys(thread, kBareKeyQuoting);
  bool needed = true;
  if (thread.mode == Mode::value && marks.tagged && thread.count == 0) {
    needed = false;
    for (const Shape& shape : expected(thread)) {
      if (thread.frame == kNoFrame) {
        open(thread, shape, notation(thread));
      } else if (shape.type == kString) {
        begin_text(Mode::string, thread, shape, *marks.string);
      } else {
        needed = true;
      }
    }
  }
  if (needed) threads_.push_back(thread);
}

void Matcher::go_to(Mode mode, const Thread& from, int frame, std::string_view owed) {
  go_on({.mode = mode, .part = from.part, .frame = frame, .owed = owed});
}

void Matcher::enter_part(int index) {
  const Part& entered = (*layout_)[index];
  const Thread thread{Mode::in_part, index};
  if (entered.kind == Part::Kind::literal) return go_to(Mode::after_part, thread, kNoFrame, entered.text);
  if (entered.kind == Part::Kind::value) return go_to(Mode::value, thread, kNoFrame);
  threads_.push_back(thread);
  if (entered.kind == Part::Kind::run && entered.count.least == 0) go_to(Mode::after_part, thread, kNoFrame);
}

void Matcher::begin_keys(const Thread& thread, const Quoting& quoting) {
  const Frame& frame = frames_[thread.frame];
  if (frame.listed < std::ssize(frame.shape->keys)) begin_text(Mode::key, thread, *frame.shape, quoting);
  if (!takes_other_keys(frame)) return;
  for (const Shape* key : frame.shape->other_keys) begin_text(Mode::key, thread, *key, quoting);
}

void Matcher::begin_text(Mode mode, const Thread& from, const Shape& shape, const Quoting& quoting,
                         std::string_view owed) {
  threads_.push_back({.mode = mode,
                      .part = from.part,
                      .frame = from.frame,
                      .owed = owed,
                      .shape = &shape,
                      .quoting = &quoting,
                      .begin = static_cast<uint32_t>(text_.size() + owed.size()),
                      .text = shape.text.start()});
}

void Matcher::begin_value(const Thread& thread, int byte) {
  const Marks& marks = marks_of(notation(thread));
  const bool digit = byte == '-' || (byte >= '0' && byte <= '9');
  if (!digit && std::string_view("\"<[{tfnTFN").find(static_cast<char>(byte)) == std::string_view::npos) return;
  moves_ -= std::ssize(expected(thread));
  for (const Shape& shape : expected(thread)) {
    if (digit != (shape.type == kNumber) || (thread.frame != kNoFrame && is_used_up(frames_[thread.frame], shape)))
      continue;
    if (shape.type == kNumber) {
      const auto begin = static_cast<uint32_t>(text_.size() - 1);
      step_number({.mode = Mode::number, .part = thread.part, .frame = thread.frame, .shape = &shape, .begin = begin},
                  byte);
    } else if (shape.type == kString) {
      const std::string_view quote = marks.string->close;
      if (!marks.tagged && byte == quote.front())
        begin_text(Mode::string, thread, shape, *marks.string, quote.substr(1));
    } else if (shape.constant) {
      const std::string_view word = spelling_of(*shape.constant, marks.tagged && byte < 'a');
      if (byte == word.front()) end_value(thread, thread.frame, {&shape}, word.substr(1));
    } else if (byte == (shape.type == kArray ? '[' : '{')) {
      open(thread, shape, marks.tagged ? Notation::json : notation(thread));
    }
  }
}

void Matcher::open(const Thread& thread, const Shape& shape, Notation notation) {
  const int depth = thread.frame == kNoFrame ? 1 : frames_[thread.frame].depth + 1;
  if (depth > kDeepestJson) return;
  frames_.push_back({&shape, notation, thread.frame, depth});
  if (shape.type == kArray) frames_.back().expected = &shapes_->of_item(shape, 0);
  go_to(Mode::item, thread, static_cast<int>(frames_.size()) - 1);
}

// At the first byte of the closing mark.
void Matcher::end_text(const Thread& thread, std::string_view owed) {
  const TextRule& rule = thread.shape->text;
  if (!rule.can_end(thread.text) && may_look()) return;
  const int word = thread.text.first_word;
  if (rule.words && thread.frame != kNoFrame && !has_unused(frames_[thread.frame], *thread.shape, word, word + 1))
    return;
  const Item item{thread.shape, thread.begin, static_cast<uint32_t>(text_.size() - 1), thread.quoting->escapes, word};
  thread.mode == Mode::key ? end_key(thread, item, owed) : end_value(thread, thread.frame, item, owed);
}

void Matcher::end_key(const Thread& thread, Item key, std::string_view owed) {
  Frame frame = frames_[thread.frame];
  const Shape& object = *frame.shape;
  if (key.shape == &object) {
    ++frame.listed;
    frame.required += object.required[key.word] ? 1 : 0;
    frame.expected = &shapes_->of_listed(object, key.word);
  } else if (may_look()) {
    const std::string name = text_of(key);
    if ((name.empty() && !key.escapes) || std::ranges::binary_search(object.keys, name) || !passes_check(key)) return;
    key.hash = std::hash<std::string>()(name);
    for (int other = frame.last; other >= 0; other = items_[other].previous) {
      if (items_[items_[other].key].hash == key.hash) return;
    }
    frame.expected = &shapes_->of_other(object, name, moves_);
  } else {
    frame.expected = &shapes_->of({});
  }
  if (frame.expected->empty()) return;
  frame.key = static_cast<int>(items_.size());
  items_.push_back(key);
  frames_.push_back(frame);
  ended_value_ = true;
  const bool opened = thread.quoting == &kBareKeyQuoting || marks_of(frame.notation).value_open.empty();
  go_to(opened ? Mode::value : Mode::after_key, thread, static_cast<int>(frames_.size()) - 1, owed);
}

// `frame` is the one that the value belongs to.
void Matcher::end_value(const Thread& thread, int frame, Item item, std::string_view owed) {
  if (!passes_check(item)) return;
  ended_value_ = true;
  if (frame == kNoFrame) return go_to(Mode::after_part, thread, kNoFrame, owed);
  Frame grown = frames_[frame];
  if (grown.shape->unique && may_look() && steps_ >= 0) {
    item.hash = std::hash<Json>()(value_of(item));
    for (int other = grown.last; other >= 0; other = items_[other].previous, --steps_) {
      if (items_[other].hash == item.hash) return;
    }
  }
  item.previous = std::exchange(grown.last, static_cast<int>(items_.size()));
  item.key = grown.key;
  ++grown.count;
  if (grown.shape->type == kArray) grown.expected = &shapes_->of_item(*grown.shape, grown.count);
  items_.push_back(item);
  frames_.push_back(grown);
  const bool closed = marks_of(grown.notation).tagged && item.shape->type == kString;
  go_to(closed ? Mode::item : Mode::after_value, thread, static_cast<int>(frames_.size()) - 1, owed);
}

const Choices& Matcher::expected(const Thread& thread) const {
  return thread.frame == kNoFrame ? *part(thread).choices : *frames_[thread.frame].expected;
}

Notation Matcher::notation(const Thread& thread) const {
  return thread.frame == kNoFrame ? part(thread).notation : frames_[thread.frame].notation;
}

bool Matcher::can_add(const Frame& frame) const {
  const Shape& shape = *frame.shape;
  if (frame.count >= shape.count.most) return false;
  if (shape.type == kObject) return frame.listed < std::ssize(shape.keys) || takes_other_keys(frame);
  return std::ranges::any_of(*frame.expected, [&](const Shape& item) { return !is_used_up(frame, item); });
}

bool Matcher::takes_other_keys(const Frame& frame) const {
  const Shape& object = *frame.shape;
  const int missing = object.required_count - frame.required;
  return !object.other_keys.empty() && frame.count + missing < object.count.most;
}

// Whether one of these words of `shape` may still be a key or an item of the frame.
bool Matcher::has_unused(const Frame& frame, const Shape& shape, int first_word, int end_word) const {
  const bool keys = &shape == frame.shape && shape.type == kObject;
  int unused = end_word - first_word;
  if (!keys && !frame.shape->unique) return true;
  // Where there is room only for the required keys, the others count as used.
  const bool tight = keys && frame.count + (shape.required_count - frame.required) >= shape.count.most;
  if (tight)
    unused = static_cast<int>(std::count(shape.required.begin() + first_word, shape.required.begin() + end_word, true));
  for (int at = frame.last; at >= 0; at = items_[at].previous) {
    const Item& used = items_[keys ? items_[at].key : at];
    if (used.shape == &shape && first_word <= used.word && used.word < end_word &&
        (!tight || shape.required[used.word]))
      --unused;
  }
  return unused > 0;
}

// Whether every value of this shape is already an item of the frame, which wants each only once.
bool Matcher::is_used_up(const Frame& frame, const Shape& shape) const {
  if (shape.constant) return !has_unused(frame, shape, 0, 1);
  return shape.type == kString && shape.text.words && !has_unused(frame, shape, 0, shape.text.start().end_word);
}

bool Matcher::passes_check(const Item& item) {
  const Shape& shape = *item.shape;
  if (shape.check == nullptr || !may_look() || steps_ < 0) return true;
  // Threads that took different branches of one schema end the same value.
  if (last_check_.schemas != shape.check || last_check_.type != shape.type)
    last_check_ = {shape.check, shape.type, is_valid(*shape.check, value_of(item), steps_) || steps_ < 0};
  return last_check_.passed;
}

// Whether what was written can be looked at. If not, the caller lets it pass, and that is noted.
bool Matcher::may_look() {
  doubted_ = doubted_ || blind_;
  return !blind_;
}

std::string Matcher::text_of(const Item& item) const {
  std::string text = text_.substr(item.begin, item.end - item.begin);
  if (!item.escapes || text.find('\\') == std::string::npos) return text;
  return Json::parse('"' + text + '"').get<std::string>();
}

Json Matcher::value_of(const Item& item) {
  steps_ -= 4 + (item.end - item.begin) / 16;
  const Shape& shape = *item.shape;
  if (shape.constant) return *shape.constant;
  if (shape.type == kString) return text_of(item);
  if (shape.type == kNumber) return Json::parse(text_of(item));
  Json value = shape.type == kArray ? Json::array() : Json::object();
  for (int at = item.last_child; at >= 0; at = items_[at].previous) {
    Json child = value_of(items_[at]);
    shape.type == kArray ? value.push_back(std::move(child))
                         : void(value[text_of(items_[items_[at].key])] = std::move(child));
  }
  if (shape.type == kArray) std::reverse(value.begin(), value.end());
  return value;
}

Matcher::Trial::Trial(Matcher& matcher)
    : matcher_(matcher),
      bytes_(matcher.text_.size()),
      items_(matcher.items_.size()),
      frames_(matcher.frames_.size()),
      threads_(matcher.threads_.size()) {
  matcher.steps_ = kMostTrialSteps;
  matcher.moves_ = kMostTrialMoves;
}

Matcher::Trial::~Trial() { start({}); }

void Matcher::Trial::start(std::span<const Thread> threads, bool blind) {
  matcher_.text_.resize(bytes_);
  matcher_.items_.resize(items_);
  matcher_.frames_.resize(frames_);
  matcher_.threads_.resize(threads_);
  matcher_.threads_.insert(matcher_.threads_.end(), threads.begin(), threads.end());
  matcher_.blind_ = blind;
  levels_.assign(1, {threads_, matcher_.threads_.size(), false});
}

bool Matcher::Trial::step(size_t depth, int byte) {
  const Level from = levels_[depth];
  std::vector<Thread>& threads = matcher_.threads_;
  threads.erase(threads.begin() + static_cast<ptrdiff_t>(from.end), threads.end());
  if (matcher_.text_.size() != bytes_ + depth + 1) matcher_.text_.resize(bytes_ + depth + 1);
  matcher_.text_.back() = static_cast<char>(byte);
  matcher_.doubted_ = from.doubted;
  if (!matcher_.step_all(from.first, from.end, byte)) return false;
  if (levels_.size() < depth + 2) levels_.resize(depth + 2);
  levels_[depth + 1] = {from.end, threads.size(), matcher_.doubted_};
  return true;
}

bool Matcher::Trial::takes(std::string_view bytes) {
  for (size_t depth = 0; depth < bytes.size(); ++depth) {
    if (!step(depth, static_cast<uint8_t>(bytes[depth]))) return false;
  }
  return true;
}

}  // namespace tidepool::schema

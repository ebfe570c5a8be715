#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "text/reply/markers.h"
#include "text/unicode.h"

namespace tidepool {

inline bool is_one_of(char c, std::string_view bytes) { return bytes.find(c) != std::string_view::npos; }

// What has arrived of a reply and is yet to be read, in whole characters.
struct Unread {
  enum class End : uint8_t { open, stopped, cut };  // more may come; the model has ended it; a limit has

  std::string_view text;
  End end = End::open;
  bool starved = false;  // the last step looked past the text, so it does not count
};

enum class Outcome : uint8_t { more, done, failed };

// Readers go in steps. A step looks ahead, decides, and changes its reader only once commit() has agreed. One that
// needs text which has not arrived is tried again later, so no result depends on how the reply was cut. No step sees
// further than kReach, so reading takes linear time. A copy looks on by itself.
class Lookahead {
 public:
  static constexpr size_t kReach = 1024;

  explicit Lookahead(Unread& unread) : unread_(&unread) {}

  bool more() const {
    if (out_of_reach()) return false;
    if (at_ < unread_->text.size()) return true;
    unread_->starved |= unread_->end != Unread::End::stopped;
    return false;
  }
  bool out_of_reach() const { return at_ >= kReach; }
  bool at_end() const { return !more() && !out_of_reach(); }
  // Whether a limit has ended the reply just here. It never waits for more.
  bool at_cut() const { return unread_->end == Unread::End::cut && at_ == unread_->text.size() && !out_of_reach(); }

  char peek() const { return more() ? unread_->text[at_] : '\0'; }
  bool sees(std::string_view mark) const { return Lookahead(*this).take(mark); }
  bool sees_one_of(std::string_view bytes) const { return more() && is_one_of(peek(), bytes); }
  template <typename Marks>
  bool sees_any(const Marks& marks) const {
    return Lookahead(*this).take_any(marks);
  }

  bool take(std::string_view mark) {
    Lookahead past = *this;
    for (const char c : mark) {
      if (!past.more() || past.peek() != c) return false;
      ++past.at_;
    }
    *this = past;
    return !mark.empty();
  }
  template <typename Marks>
  bool take_any(const Marks& marks) {
    return std::ranges::any_of(marks, [&](std::string_view mark) { return take(mark); });
  }
  // Empty at the end.
  std::string_view take_character() {
    const size_t size = more() ? first_character(unread_->text.substr(at_)).size : 0;
    at_ += size;
    return unread_->text.substr(at_ - size, size);
  }
  // `wanted` is asked about each character's first byte.
  template <typename Predicate>
  std::string_view take_while(Predicate wanted, size_t longest = kReach) {
    const Lookahead start = *this;
    while (at_ - start.at_ < longest && more() && wanted(peek())) take_character();
    return since(start);
  }
  std::string_view take_all(std::string_view bytes) {
    return take_while([&](char c) { return is_one_of(c, bytes); });
  }
  std::string_view take_until(std::string_view bytes, size_t longest = kReach) {
    return take_while([&](char c) { return !is_one_of(c, bytes); }, longest);
  }
  bool skip_blanks() { return !take_all(kBlanks).empty(); }

  std::string_view since(const Lookahead& start) const { return unread_->text.substr(start.at_, at_ - start.at_); }

  bool starved() const { return unread_->starved; }
  // Removes what was taken from the unread text, unless the step has starved.
  bool commit() {
    if (unread_->starved) return false;
    unread_->text.remove_prefix(at_);
    at_ = 0;
    return true;
  }
  // For a step that only passes over markup.
  Outcome pass() {
    commit();
    return Outcome::more;
  }

 private:
  Unread* unread_;
  size_t at_ = 0;
};

// What a search within a step's reach can say.
enum class Found : uint8_t { no, yes, out_of_reach };

// Repeats `step` until it is done, fails, or has to wait.
template <typename Step>
Outcome read_steps(Unread& unread, Step step) {
  for (unread.starved = false;;) {
    const Outcome outcome = step();
    if (unread.starved) return Outcome::more;
    if (outcome != Outcome::more) return outcome;
  }
}

}  // namespace tidepool

#include "text/reply/prose.h"

#include "text/reply/call_marks.h"

namespace tidepool {

void Prose::add(std::string_view text) {
  for (const char c : text) {
    ticks_ = c == '`' ? ticks_ + 1 : 0;
    if (ticks_ == 1) {
      ticks_begin_line_ = !line_begun_;
      in_span_ = !in_span_;
    }
    if (ticks_ == std::ssize(kFence) && ticks_begin_line_) fenced_ = !fenced_;
    if (c == '\n') line_begun_ = in_span_ = false;
    opens_quote_ = c == '(' || (is_one_of(c, "\"'*") && (opens_quote_ || after_blank() || last_ == ':'));
    last_ = c;
    if (is_one_of(c, kBlanks)) continue;
    last_shown_ = c;
    line_begun_ = true;
  }
}

bool Prose::mentions() const {
  if (fenced_ || (in_span_ && !(ticks_ >= std::ssize(kFence) && ticks_begin_line_))) return true;
  return opens_quote_ || (line_begun_ && last_ == ' ' && !is_one_of(last_shown_, ".!?"));
}

bool Prose::inside_word() const { return in_word(last_); }

}  // namespace tidepool

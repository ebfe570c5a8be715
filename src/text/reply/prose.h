#pragma once

#include <string_view>

namespace tidepool {

// Follows an answer's text, to tell a tag that it speaks of from one that is markup.
class Prose {
 public:
  void add(std::string_view text);

  bool is_empty() const { return last_shown_ == 0; }  // but for blanks
  bool at_line_start() const { return !line_begun_; }
  bool after_blank() const { return last_ == ' ' || !line_begun_; }
  // Whether what comes next stands in code, in quotes, or in the middle of a sentence.
  bool mentions() const;
  bool inside_word() const;

 private:
  char last_ = 0;
  char last_shown_ = 0;      // that is no blank
  bool line_begun_ = false;  // with more than blanks
  int ticks_ = 0;            // in the run of backticks that the text ends with
  bool ticks_begin_line_ = false;
  bool opens_quote_ = false;  // the last byte
  bool fenced_ = false;
  bool in_span_ = false;  // of code, within a line
};

}  // namespace tidepool

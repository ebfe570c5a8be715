#pragma once

#include <string>

#include "text/reply/call_marks.h"
#include "text/reply/value_writer.h"

namespace tidepool {

// What stands around a literal.
struct LiteralStyle {
  bool gemma = false;        // keys have no quotes, and strings have Gemma's
  bool delimited = false;    // it ends where the text does
  std::string_view closers;  // the brackets that should follow it
  bool tagged = false;       // and whether a closing tag should follow those
};

// Where in a literal the reading stands.
struct LiteralPlace {
  ValueWriter& writer;
  LiteralStyle style;
  std::string closers;  // of the open brackets

  // Whether what comes next can follow a value: strictly, or with a comma missing.
  bool at_separator(Lookahead ahead) const;
  bool value_may_end(Lookahead ahead) const;
};

// Whether the model wrote a closing quote or bracket, or the reader supplies it.
enum class Closing : uint8_t { written, inferred };

// Reads a string of a literal, from just after its opening quote. It finds the end even if a quote is missing, spare or
// of the wrong kind, and holds back only what could be that end.
class StringReader {
 public:
  enum class Content : uint8_t { text, path };  // in a path, a backslash is no escape

  // `closing` is empty if the opening quote is missing.
  StringReader(LiteralPlace& place, std::string_view closing, Content content);

  Outcome step(Lookahead ahead);
  bool inferred_end() const { return inferred_end_; }

  // Whether the string that starts here is a Windows path whose backslashes were not doubled.
  static bool is_unescaped_path(Lookahead ahead, std::string_view closing);
  // Whether this place is inside a string whose opening quote is missing.
  static bool is_inside(const LiteralPlace& place, Lookahead ahead);

 private:
  enum class Likelihood : uint8_t { no, maybe, surely };

  Outcome read_escape(Lookahead ahead);
  Outcome read_quote(Lookahead ahead, std::string_view quote);
  Outcome add(Lookahead ahead, std::string_view text);
  Outcome end(Lookahead ahead, Closing closing = Closing::written);
  Likelihood literal_resumes(Lookahead ahead) const;
  bool call_ends(Lookahead ahead) const;

  LiteralPlace& place_;
  bool bare_;
  std::string_view closing_;
  bool escapes_;
  char last_ = 0;         // byte of the text
  char last_shown_ = 0;   // that is no blank
  int brackets_ = 0;      // that the text has left open
  int inner_quotes_ = 0;  // that lacked their backslash
  bool odd_single_ = false;
  bool odd_double_ = false;
  bool doubted_ = false;  // it may have ended already
  bool inferred_end_ = false;
};

}  // namespace tidepool

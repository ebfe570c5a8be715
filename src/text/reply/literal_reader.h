#pragma once

#include <optional>
#include <string>

#include "text/reply/string_reader.h"

namespace tidepool {

// Reads one value that is spelled as in JSON, Python or Gemma's calls, or a mix of them. Valid JSON keeps its meaning.
// A slip is repaired if it has one plain reading, and otherwise the reading fails.
class LiteralReader {
 public:
  // The writer must outlive this. If it has an object open, the rest of that is read.
  LiteralReader(ValueWriter& writer, LiteralStyle style);

  Outcome step(Unread& unread);

 private:
  Outcome read_value(Lookahead ahead);
  Outcome read_word(Lookahead ahead);
  Outcome read_between(Lookahead ahead);
  Outcome read_closing_bracket(Lookahead ahead);
  Outcome close_all(Lookahead ahead);
  Outcome end_value();
  bool close_level(Closing closing);

  LiteralPlace place_;
  std::optional<StringReader> string_;
  bool wants_value_;
  bool after_item_ = false;  // and before its comma
  bool padded_ = false;      // by blanks that could be the start of a string without its opening quote
  bool inferred_string_end_ = false;
  bool inferred_bracket_ = false;
};

// The same for a value whose extent is known. Says whether all of `text` could be read.
bool read_literal(std::string_view text, ValueWriter& writer);

// A number or constant as JSON spells it. Templates print earlier calls' values as Python does, and models follow them.
std::optional<std::string_view> scalar_json(std::string_view word);

}  // namespace tidepool

#include "text/reply/literal_reader.h"

#include <nlohmann/json.hpp>

#include "text/reply/call_reader.h"

namespace tidepool {

LiteralReader::LiteralReader(ValueWriter& writer, LiteralStyle style)
    : place_{writer, style, std::string(writer.levels().size(), '}')}, wants_value_(writer.levels().empty()) {}

Outcome LiteralReader::step(Unread& unread) {
  Lookahead ahead(unread);
  if (string_) {
    const Outcome outcome = string_->step(ahead);
    if (outcome != Outcome::done) return outcome;
    inferred_string_end_ |= string_->inferred_end();
    string_.reset();
    return end_value();
  }
  if (const std::string_view blanks = ahead.take_all(kBlanks); !blanks.empty()) {
    padded_ |= blanks != " " && !(place_.writer.in_list() && is_one_of(blanks.front(), "\r\n"));
    return ahead.pass();
  }
  return wants_value_ ? read_value(ahead) : read_between(ahead);
}

Outcome LiteralReader::read_value(Lookahead ahead) {
  if (ahead.sees_one_of("{[(")) {
    if (place_.writer.next().only(ValueSchema::Type::string) && StringReader::is_inside(place_, ahead))
      return read_word(ahead);
    const char bracket = ahead.take_character().front();
    if (!ahead.commit()) return Outcome::more;
    const bool is_object = bracket == '{' || (bracket == '(' && place_.closers.empty() && !place_.style.delimited);
    place_.writer.open(is_object ? ValueWriter::Container::object : ValueWriter::Container::list);
    place_.closers += bracket == '{' ? '}' : bracket == '[' ? ']' : ')';
    wants_value_ = after_item_ = false;
    return place_.writer.faulty() ? Outcome::failed : Outcome::more;
  }
  const std::optional<Tags> quote = take_quote(ahead);
  if (!quote) return read_word(ahead);
  const bool is_path = quote->open != kGemmaQuote && StringReader::is_unescaped_path(ahead, quote->close);
  if (ahead.commit())
    string_.emplace(place_, quote->close, is_path ? StringReader::Content::path : StringReader::Content::text);
  return Outcome::more;
}

// A number, a constant, or a string that lacks its opening quote.
Outcome LiteralReader::read_word(Lookahead ahead) {
  const ValueSchema& schema = place_.writer.next();
  const bool wants_text = schema.only(ValueSchema::Type::string);
  Lookahead past = ahead;
  const std::optional<std::string_view> scalar =
      scalar_json(past.take_while([](char c) { return in_word(c) || c == '-' || c == '+' || c == '.'; }));
  if (scalar && past.at_end() && !place_.style.delimited) return Outcome::failed;  // it may have lost digits
  if (scalar && place_.value_may_end(past) && !(wants_text && StringReader::is_inside(place_, past))) {
    if (!past.commit()) return Outcome::more;
    const bool as_text = wants_text && place_.style.gemma && !is_letter(scalar->front());
    place_.writer.value(as_text ? as_json_string(*scalar) : std::string(*scalar));
    return end_value();
  }
  if (padded_ || place_.closers.empty() || (schema.typed() && !schema.admits(ValueSchema::Type::string)) ||
      ahead.sees_one_of(",}])") || at_call_border(ahead)) {
    return Outcome::failed;
  }
  if (ahead.commit()) string_.emplace(place_, "", StringReader::Content::text);
  return Outcome::more;
}

Outcome LiteralReader::read_between(Lookahead ahead) {
  if (ahead.sees_one_of(kClosingBrackets)) return read_closing_bracket(ahead);
  if (at_call_border(ahead)) return close_all(ahead);
  if (after_item_ && ahead.take(",")) {
    if (ahead.commit()) after_item_ = false;
    return Outcome::more;
  }
  if (place_.writer.in_list()) return after_item_ ? Outcome::failed : read_value(ahead);
  const std::optional<LiteralKey> key = take_literal_key(ahead);
  if (!key) return Outcome::failed;
  if (!ahead.commit()) return Outcome::more;
  place_.writer.key(key->text);
  wants_value_ = true;
  padded_ = false;
  return Outcome::more;
}

Outcome LiteralReader::read_closing_bracket(Lookahead ahead) {
  Lookahead past = ahead;
  const char bracket = past.take_character().front();
  Lookahead next = past;
  bool spare = false;
  if (bracket != place_.closers.back()) {
    next.skip_blanks();
    spare = next.sees(",") || !is_one_of(bracket, place_.closers);
    if (spare && !place_.writer.json().ends_with(bracket)) return Outcome::failed;  // its twin may be missing
    if (!spare) return !ahead.commit() ? Outcome::more : close_level(Closing::inferred) ? end_value() : Outcome::failed;
  } else if (place_.closers.size() == 1 && !place_.writer.in_list()) {
    // The arguments go on if one of them follows. These keys belong to the object around them.
    Lookahead comma = next;
    comma.skip_blanks();
    if (comma.take(",")) (next = comma).skip_blanks();
    const std::optional<LiteralKey> key = next.sees_one_of(kBlanks) ? std::nullopt : take_literal_key(next);
    spare = key && place_.writer.is_due(key->text) && key->text != "id" && key->text != "type" && key->text != "name";
  }
  if (!past.commit()) return Outcome::more;
  inferred_bracket_ |= spare;
  return spare ? Outcome::more : close_level(Closing::written) ? end_value() : Outcome::failed;
}

// A tag says that the call is over. The mere end of the reply says so only after a whole argument, with none missing.
Outcome LiteralReader::close_all(Lookahead ahead) {
  const ValueWriter& writer = place_.writer;
  const bool broken_off = ahead.at_end() && !place_.style.delimited;
  if (broken_off && !(place_.closers.size() == 1 && after_item_ && !inferred_string_end_ && writer.has_required()))
    return Outcome::failed;
  return !ahead.commit() ? Outcome::more : close_level(Closing::inferred) ? end_value() : Outcome::failed;
}

// A list of lists that lacks a bracket could have lost any of them.
bool LiteralReader::close_level(Closing closing) {
  const bool inferred = closing == Closing::inferred;
  if (inferred && place_.writer.levels().back().holds_list) return false;
  inferred_bracket_ |= inferred;
  place_.writer.close();
  place_.closers.pop_back();
  return !(inferred_bracket_ && place_.writer.has_stray_key());
}

Outcome LiteralReader::end_value() {
  wants_value_ = padded_ = false;
  after_item_ = true;
  return place_.writer.faulty() ? Outcome::failed : place_.closers.empty() ? Outcome::done : Outcome::more;
}

bool read_literal(std::string_view text, ValueWriter& writer) {
  Unread unread{text, Unread::End::stopped};
  LiteralReader reader(writer, {.delimited = true});
  if (read_steps(unread, [&] { return reader.step(unread); }) != Outcome::done) return false;
  const std::string_view rest = after_blanks(unread.text);
  return rest.empty() || (!writer.has_stray_key() && rest.find_first_not_of("}]), \t\r\n") == std::string_view::npos);
}

std::optional<std::string_view> scalar_json(std::string_view word) {
  if (word == "true" || word == "True") return "true";
  if (word == "false" || word == "False") return "false";
  if (word == "null" || word == "None") return "null";
  if (word.empty() || !(is_digit(word.front()) || word.front() == '-') || !is_digit(word.back())) return {};
  return word.find('\0') == std::string_view::npos && nlohmann::json::accept(word) ? std::optional(word) : std::nullopt;
}

}  // namespace tidepool

#include "text/reply/string_reader.h"

#include <charconv>

namespace tidepool {
namespace {

std::string_view usual_quote(const LiteralStyle& style) { return style.gemma ? kGemmaQuote : "\""; }

// The UTF-16 unit of an escape such as \u00e9.
std::optional<unsigned> take_escaped_unit(Lookahead& ahead) {
  if (!ahead.take("\\u")) return {};
  const std::string_view digits = ahead.take_while(in_word, 4);
  unsigned unit = 0;
  const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), unit, 16).ptr;
  return end - digits.data() == 4 ? std::optional(unit) : std::nullopt;
}

bool take_json_escape(Lookahead& ahead) {
  constexpr std::array kShort = {"\\n", "\\\"", "\\\\", "\\t", "\\r", "\\/", "\\b", "\\f"};
  if (ahead.take_any(kShort)) return true;
  Lookahead past = ahead;
  const std::optional<unsigned> unit = take_escaped_unit(past);
  if (!unit || (*unit >> 11 == 0x1b && (*unit >> 10 != 0x36 || take_escaped_unit(past).value_or(0) >> 10 != 0x37)))
    return false;
  ahead = past;
  return true;
}

enum class Within : uint8_t { string, unknown };

// Whether the next quote closes a string. One that stands where a string could open does so only within a string.
Found closing_quote_ahead(const LiteralPlace& place, Lookahead ahead, std::string_view quote, bool escapes,
                          Within within) {
  for (char last = 0; ahead.more();) {
    if (ahead.take(quote) || (place.style.gemma && ahead.take(kGemmaQuote))) {
      const bool may_open = is_one_of(last, ":=,[{");
      const bool closes = may_open ? within == Within::string && place.at_separator(ahead)
                                   : place.at_separator(ahead) || (ahead.take(quote) && place.at_separator(ahead));
      return closes ? Found::yes : Found::no;
    }
    if (!ahead.sees_one_of(kBlanks)) last = ahead.peek();
    if (escapes) ahead.take("\\");
    ahead.take_character();
  }
  return ahead.out_of_reach() ? Found::out_of_reach : Found::no;
}

}  // namespace

bool LiteralPlace::at_separator(Lookahead ahead) const {
  ahead.skip_blanks();
  return ahead.sees(",") || ahead.sees_one_of(closers) || ahead.sees_one_of("}]") || ahead.out_of_reach() ||
         at_call_border(ahead);
}

bool LiteralPlace::value_may_end(Lookahead ahead) const {
  if (at_separator(ahead)) return true;
  if (closers.empty() || writer.in_list()) return false;
  ahead.skip_blanks();
  const std::optional<LiteralKey> key = take_literal_key(ahead);
  return key && (key->quoted || (style.gemma && writer.is_due(key->text)));
}

StringReader::StringReader(LiteralPlace& place, std::string_view closing, Content content)
    : place_(place),
      bare_(closing.empty()),
      closing_(bare_ ? usual_quote(place.style) : closing),
      escapes_(closing_ != kGemmaQuote && content == Content::text) {
  place_.writer.begin_string();
}

bool StringReader::is_unescaped_path(Lookahead ahead, std::string_view closing) {
  if (ahead.take_while(is_letter, 1).empty() || !ahead.take(":") || !ahead.sees("\\")) return false;
  bool unknown_escape = false;
  while (ahead.more() && !ahead.sees(closing)) {
    if (ahead.sees("\\\\")) return false;
    if (take_json_escape(ahead)) continue;
    unknown_escape |= ahead.take_character() == "\\";
  }
  return unknown_escape && !ahead.out_of_reach();
}

bool StringReader::is_inside(const LiteralPlace& place, Lookahead ahead) {
  return !place.closers.empty() &&
         closing_quote_ahead(place, ahead, usual_quote(place.style), !place.style.gemma, Within::unknown) == Found::yes;
}

Outcome StringReader::step(Lookahead ahead) {
  if (!ahead.more()) return Outcome::failed;
  if (escapes_ && ahead.sees("\\")) return read_escape(ahead);
  if (ahead.sees(closing_)) return read_quote(ahead, closing_);
  if (place_.style.gemma && ahead.sees(kGemmaQuote)) return read_quote(ahead, kGemmaQuote);

  // Without its quote, the string ends where the literal plainly resumes, unless that quote is still to come.
  Lookahead past = ahead;
  const bool wrong_quote = (!odd_double_ && past.take("\"")) || (!odd_single_ && past.take("'"));
  const bool may_resume = wrong_quote || ahead.sees_one_of(bare_ ? ",}])< \t\r\n" : escapes_ ? ",}])<\n" : ",}])<");
  if (const Likelihood resumes = may_resume ? literal_resumes(past) : Likelihood::no; resumes != Likelihood::no) {
    const Found quote = closing_quote_ahead(place_, past, closing_, escapes_, Within::string);
    if (quote == Found::no) {
      const bool escaped_its_quote = escapes_ && last_ == '"' && odd_double_;
      const bool may_be_bare = place_.style.gemma || place_.writer.next().typed();
      if (resumes == Likelihood::maybe || doubted_ || inner_quotes_ > 0 || escaped_its_quote || (bare_ && !may_be_bare))
        return Outcome::failed;
      return end(past, Closing::inferred);
    }
    if (quote == Found::out_of_reach && !ahead.starved()) doubted_ = true;
  }
  const std::string_view character = ahead.take_character();
  return add(ahead, character);
}

// An escape that JSON does not know stands for itself.
Outcome StringReader::read_escape(Lookahead ahead) {
  const Lookahead start = ahead;
  if (ahead.take("\\\"")) return add(ahead, "\"");
  if (take_json_escape(ahead)) {
    const std::string_view escape = ahead.since(start);
    if (!ahead.commit()) return Outcome::more;
    place_.writer.add_escape(escape);
    last_ = last_shown_ = '\\';
    return Outcome::more;
  }
  ahead.take("\\");
  const bool escapes_quote = ahead.take(closing_);
  return add(ahead, escapes_quote ? closing_ : "\\");
}

// A quote that cannot end the string belongs to it, if it is an apostrophe or one of a pair around some words.
Outcome StringReader::read_quote(Lookahead ahead, std::string_view quote) {
  Lookahead past = ahead;
  past.take(quote);
  if (inner_quotes_ % 2 == 0) {
    if (Lookahead twice = past; twice.take(quote) && place_.at_separator(twice)) return end(twice);
    if (place_.value_may_end(past)) return end(past);
  }
  if (quote == "'" && in_word(last_) && in_word(past.peek())) return add(past, quote);
  if (bare_ || quote == kGemmaQuote || place_.writer.in_list()) return Outcome::failed;
  if (inner_quotes_ % 2 == 0 && past.sees_one_of(kBlanks)) return Outcome::failed;
  const std::optional<LiteralKey> key = place_.closers.empty() ? std::nullopt : take_literal_key(ahead);
  if (key && (place_.writer.is_due(key->text) || inner_quotes_ % 2 == 1)) return Outcome::failed;
  if (!past.starved()) ++inner_quotes_;
  return add(past, quote);
}

Outcome StringReader::add(Lookahead ahead, std::string_view text) {
  if (!ahead.commit()) return Outcome::more;
  place_.writer.add_text(text);
  last_ = text.back();
  if (!is_one_of(last_, kBlanks)) last_shown_ = last_;
  if (is_one_of(last_, "{[(")) ++brackets_;
  if (brackets_ > 0 && is_one_of(last_, kClosingBrackets)) --brackets_;
  odd_single_ ^= last_ == '\'';
  odd_double_ ^= last_ == '"';
  return Outcome::more;
}

Outcome StringReader::end(Lookahead ahead, Closing closing) {
  if (!ahead.commit()) return Outcome::more;
  inferred_end_ = closing == Closing::inferred;
  place_.writer.end_string();
  return Outcome::done;
}

// Whether what follows reads as the brackets and keys after the string.
StringReader::Likelihood StringReader::literal_resumes(Lookahead ahead) const {
  const bool after_space = last_ == ' ' || ahead.sees(" ");
  ahead.skip_blanks();
  if (ahead.sees_any(kCallClosings)) {
    const bool plain = place_.style.tagged && !after_space && !is_one_of(last_shown_, kClosingBrackets);
    return !call_ends(ahead) ? Likelihood::no : plain ? Likelihood::surely : Likelihood::maybe;
  }
  if (brackets_ > 0 && (bare_ || !ahead.sees(","))) return Likelihood::no;
  size_t depth = place_.closers.size();
  for (; depth > 0 && ahead.take({&place_.closers[depth - 1], 1}); --depth) ahead.skip_blanks();
  if (depth == 0) {
    for (const char& bracket : place_.style.closers) {
      if (!ahead.take({&bracket, 1})) return Likelihood::no;
      ahead.skip_blanks();
    }
    const bool may_be_code = after_space && !bare_ && !place_.style.tagged;  // that the reply breaks off in
    return !call_ends(ahead) ? Likelihood::no : may_be_code ? Likelihood::maybe : Likelihood::surely;
  }
  if (!ahead.take(",")) return Likelihood::no;
  const bool spaced = ahead.skip_blanks();
  const Likelihood plain = brackets_ > 0 ? Likelihood::maybe : Likelihood::surely;
  const ValueWriter::Level& level = place_.writer.levels()[depth - 1];
  if (ahead.sees({&place_.closers[depth - 1], 1})) return bare_ ? plain : Likelihood::maybe;
  if (!level.object) {
    if (bare_ || ahead.sees(closing_)) return plain;
    return depth < place_.closers.size() ? Likelihood::maybe : Likelihood::no;
  }
  const std::optional<LiteralKey> key = take_literal_key(ahead);
  if (!key) return Likelihood::no;
  if (level.schema.lists(key->text)) return key->quoted || bare_ || place_.style.gemma ? plain : Likelihood::maybe;
  if (!level.schema.lists_keys()) return bare_ ? plain : Likelihood::maybe;
  return spaced && !key->quoted && !bare_ ? Likelihood::no : Likelihood::maybe;  // the first is how prose looks
}

bool StringReader::call_ends(Lookahead ahead) const {
  if (!ahead.take_any(kCallClosings) && !ahead.take(kFence) && place_.style.tagged) return false;
  ahead.skip_blanks();
  return ahead.at_end() || ahead.sees_any(kCallOpenings);
}

}  // namespace tidepool

#include "text/reply/call_marks.h"

#include <nlohmann/json.hpp>

#include "text/reply/call_reader.h"

namespace tidepool {

std::string_view take_name(Lookahead& ahead) { return ahead.take_while(in_name, kLongestName); }

std::optional<std::string_view> take_function_tag(Lookahead& ahead) {
  Lookahead tag = ahead;
  if (!tag.take(kFunctionOpen) && !tag.take("<function name=")) return {};
  tag.take_all(" \"'");
  const std::string_view name = take_name(tag);
  tag.take_all(" \"'");
  if (name.empty() || !(tag.take(">") || tag.sees_one_of("\n<{"))) return {};
  ahead = tag;
  return name;
}

// Qwen also writes </parameter1>, </parameter/> and </parameter.
bool take_value_closing(Lookahead& ahead) {
  if (ahead.take(kArgValueTags.close)) return true;
  Lookahead tag = ahead;
  if (!tag.take(kParameterTags.close)) return false;
  tag.take_all("0123456789/");
  if (!tag.take("_function")) tag.take("function");
  if (!tag.take(">") && !tag.sees_one_of("\n<")) return false;
  ahead = tag;
  return true;
}

bool at_call_border(const Lookahead& ahead) {
  return ahead.at_end() || ahead.sees_any(kCallClosings) || ahead.sees_any(kFunctionClosings) ||
         ahead.sees_any(kCallOpenings);
}

std::optional<Tags> take_quote(Lookahead& ahead) {
  constexpr std::array kQuotes = {Tags{"\"", "\""}, Tags{kGemmaQuote, kGemmaQuote}, Tags{"'", "'"}, Tags{"`", "`"},
                                  Tags{"“", "”"}};
  for (const Tags& quote : kQuotes) {
    if (ahead.take(quote.open)) return quote;
  }
  return {};
}

std::optional<std::string> take_quoted(Lookahead& ahead) {
  Lookahead end = ahead;
  const std::optional<Tags> quote = take_quote(end);
  if (!quote) return {};
  const Lookahead start = end;
  const bool escapes = quote->open != kGemmaQuote;
  while (!end.sees(quote->close)) {
    if (escapes) end.take("\\");
    if (end.sees("\n") || end.take_character().empty()) return {};
  }
  const std::string text(end.since(start));
  end.take(quote->close);
  ahead = end;
  if (!escapes || text.find('\\') == std::string::npos) return text;
  const nlohmann::json decoded = nlohmann::json::parse('"' + text + '"', nullptr, false);
  return decoded.is_string() ? decoded.get<std::string>() : text;
}

std::optional<LiteralKey> take_literal_key(Lookahead& ahead) {
  constexpr size_t kLongestBareKey = 128;
  Lookahead end = ahead;
  std::optional<std::string> text = take_quoted(end);
  const bool quoted = text.has_value();
  if (!quoted) {
    text = without_blanks(end.take_until(":=,;{}[]()<\"'`\n", kLongestBareKey));
    if (text->empty()) return {};
    take_quote(end);  // whose twin is missing
  }
  end.skip_blanks();
  if (!end.take(":") && !end.take("=")) return {};
  ahead = end;
  return LiteralKey{std::move(*text), quoted};
}

}  // namespace tidepool

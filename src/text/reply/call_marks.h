#pragma once

#include <array>
#include <optional>
#include <string>

#include "text/reply/lookahead.h"
#include "text/reply/syntax.h"

// The small parts that calls are made of, in all the spellings that models give them. Each take_ function moves on only
// if it finds its part.
namespace tidepool {

// Models mix the syntaxes, so each reader knows the tags of all.
inline constexpr std::array kCallOpenings = {kCallTags.open, call_tags(CallSyntax::gemma).open, kMistralCalls,
                                             kGraniteCalls};
inline constexpr std::array kCallClosings = {kCallTags.close, call_tags(CallSyntax::gemma).close};
// Closed, they end a function and not the wrapper around it.
inline constexpr std::array<std::string_view, 4> kFunctionClosings = {"</function>", "</function_call>", "</invoke>",
                                                                      "</tools>"};
inline constexpr Tags kParameterTags{"<parameter", "</parameter"};  // their stems
inline constexpr Tags kArgKeyTags{"<arg_key>", "</arg_key>"};
inline constexpr Tags kArgValueTags{"<arg_value>", "</arg_value>"};
inline constexpr std::string_view kClosingBrackets = "}])";
inline constexpr std::string_view kFence = "```";

inline bool is_letter(char c) { return (c | ' ') >= 'a' && (c | ' ') <= 'z'; }
inline bool is_digit(char c) { return c >= '0' && c <= '9'; }
inline bool in_word(char c) { return is_letter(c) || is_digit(c) || c == '_' || (c & 0x80) != 0; }
inline bool in_name(char c) { return in_word(c) || c == '-' || c == '.' || c == ':' || c == '/'; }

// A tool's name, without quotes.
std::string_view take_name(Lookahead& ahead);
// Of <function=name>.
std::optional<std::string_view> take_function_tag(Lookahead& ahead);
// Of </parameter> or </arg_value>.
bool take_value_closing(Lookahead& ahead);
// Whether a call's tag or the end of the reply comes next.
bool at_call_border(const Lookahead& ahead);

// The marks of the string that opens here.
std::optional<Tags> take_quote(Lookahead& ahead);
// A short string on one line, with its quotes.
std::optional<std::string> take_quoted(Lookahead& ahead);

struct LiteralKey {
  std::string text;
  bool quoted;
};

// With the : or = after it.
std::optional<LiteralKey> take_literal_key(Lookahead& ahead);

}  // namespace tidepool

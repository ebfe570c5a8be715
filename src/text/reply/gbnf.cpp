#include "text/reply/gbnf.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "base/error.h"
#include "base/printable.h"
#include "text/reply/markers.h"

namespace tidepool {
namespace {

bool in_rule_name(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '-' || c == '_'; }

size_t rule_name_size(std::string_view text) { return std::ranges::find_if_not(text, in_rule_name) - text.begin(); }

// The size of the item that `text` begins with: a literal, a class, a token, a count, a comment, a name or a sign.
size_t gbnf_item_size(std::string_view text) {
  constexpr std::string_view kOpeners = "\"[<{#";
  constexpr std::string_view kClosers = "\"]>}\n";
  if (text.starts_with("::=")) return 3;
  if (text.starts_with("!<")) return 1 + gbnf_item_size(text.substr(1));
  const size_t kind = kOpeners.find(text.front());
  if (kind == std::string_view::npos) return std::max<size_t>(rule_name_size(text), 1);
  size_t at = 1;
  while (at < text.size() && text[at] != kClosers[kind]) at += text[at] == '\\' && kind < 2 ? 2 : 1;
  return std::min(at + 1, text.size());
}

// GBNF's \x takes two digits, and XGrammar's all that follow. Only GBNF's literals may escape a bracket.
std::string respell_escapes(std::string_view item) {
  std::string out;
  while (!item.empty()) {
    const std::string_view next = item.substr(0, item.front() == '\\' ? 2 : 1);
    out += next == "\\x" ? "\\u00" : next == "\\[" ? "\\u005B" : next == "\\]" ? "\\u005D" : next;
    item.remove_prefix(next.size());
  }
  return out;
}

// Of <spelling> or <[id]>.
Token named_token(std::string_view item, const Tokenizer& tokenizer) {
  Token id = -1;
  if (item.starts_with("<[") && item.ends_with("]>")) {
    const char* end = item.data() + item.size() - 2;
    if (std::from_chars(item.data() + 2, end, id).ptr != end) id = -1;
  } else if (const std::vector<Token> tokens = tokenizer.encode(item, Specials::parse); tokens.size() == 1) {
    id = tokens.front();
  }
  if (id < 0 || id >= tokenizer.size()) fail("{} is not one token of this model", printable(item));
  return id;
}

}  // namespace

std::string gbnf_to_ebnf(std::string_view gbnf, const Tokenizer& tokenizer) {
  if (gbnf.find('\0') != std::string_view::npos) fail("it holds a NUL byte; write \\x00");
  std::string ebnf;
  bool empty = false;  // the alternative that is being read
  while (!gbnf.empty()) {
    const std::string_view item = gbnf.substr(0, gbnf_item_size(gbnf));
    gbnf.remove_prefix(item.size());
    const char first = item.front();
    if (first == '#' || kBlanks.find(first) != std::string_view::npos) {
      ebnf += item;
      continue;
    }
    const bool begins_rule = in_rule_name(first) && after_blanks(gbnf).starts_with("::=");
    if (empty && (first == '|' || first == ')' || begins_rule)) ebnf += begins_rule ? "\"\"\n" : "\"\" ";
    empty = first == '|' || first == '(' || item == "::=";

    if (first == '"' || first == '[') {
      ebnf += respell_escapes(item);
    } else if (first == '.') {
      ebnf += R"( [\u0000-\U0010FFFF])";
    } else if (first == '<' || item.starts_with("!<")) {
      ebnf += fmt::format(" {}Token({})", first == '!' ? "Exclude" : "",
                          named_token(item.substr(first == '!' ? 1 : 0), tokenizer));
    } else {
      // XGrammar keeps some names for itself, and none of its own has a dot.
      const bool reserved = in_rule_name(first) && (first < 'a' || item == "true" || item == "false");
      ebnf.append(reserved ? "." : "").append(item);
    }
  }
  return empty ? ebnf + "\n\"\"" : ebnf;
}

}  // namespace tidepool

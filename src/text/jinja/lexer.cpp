#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace tidepool::jinja {
namespace {

using Type = Lexeme::Type;

bool is_digit(char32_t c) { return c >= '0' && c <= '9'; }
bool is_name_part(char32_t c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || is_digit(c); }

class Lexer {
 public:
  explicit Lexer(std::string_view source) : rest_(source) {}

  std::vector<Lexeme> run() {
    while (!rest_.empty()) {
      lex_text(find_tag(rest_, 0));
      if (accept("{#")) {
        skip_comment();
      } else if (const size_t size = tag_size(rest_, "raw")) {
        lex_raw(size);
      } else if (!rest_.empty()) {
        lex_tag();
      }
    }
    emit(Type::end, "the end");
    return std::move(lexemes_);
  }

 private:
  static size_t find_tag(std::string_view text, size_t from) {
    for (size_t at = text.find('{', from); at != std::string_view::npos && at + 1 < text.size();
         at = text.find('{', at + 1)) {
      if (text[at + 1] == '{' || text[at + 1] == '%' || text[at + 1] == '#') return at;
    }
    return text.size();
  }

  static std::string_view skip_sign(std::string_view text) {
    return text.substr(text.starts_with('-') || text.starts_with('+') ? 1 : 0);
  }

  // The size of the {% word %} that `text` starts with, or 0.
  static size_t tag_size(std::string_view text, std::string_view word) {
    if (!text.starts_with("{%")) return 0;
    std::string_view rest = trim_start(skip_sign(text.substr(2)), is_space);
    if (!rest.starts_with(word)) return 0;
    rest = skip_sign(trim_start(rest.substr(word.size()), is_space));
    return rest.starts_with("%}") ? text.size() - rest.size() + 2 : 0;
  }

  [[noreturn]] void fail_here(std::string_view cause) const { fail("line {}: {}", line_, cause); }

  void emit(Type type, std::string_view text) { lexemes_.push_back({type, std::string(text), line_}); }

  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    if (!taken.empty()) at_line_start_ = taken.back() == '\n';
    return taken;
  }

  std::string_view take_while(bool (*wanted)(char32_t)) {
    return take(rest_.size() - trim_start(rest_, wanted).size());
  }

  bool accept(std::string_view text) { return rest_.starts_with(text) && !take(text.size()).empty(); }

  char peek(size_t ahead = 0) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }

  // The text before a tag, less the white space that the tag removes.
  void lex_text(size_t size) {
    const bool starts_line = at_line_start_;
    std::string_view text = take(size);
    if (peek(2) == '-') {
      text = trim_end(text, is_space);
    } else if (!rest_.empty() && peek(1) != '{' && peek(2) != '+') {
      const size_t last_line = text.rfind('\n') + 1;
      const bool is_indent = (last_line > 0 || starts_line) && trim_start(text.substr(last_line), is_space).empty();
      if (is_indent) text = text.substr(0, last_line);
    }
    if (!text.empty()) emit(Type::text, text);
  }

  enum class LineEnd : uint8_t { keep, drop };

  // `sign` is the character before the tag's closing pair.
  void trim_after_tag(char sign, LineEnd line_end) {
    if (sign == '-') {
      take_while(is_space);
    } else if (line_end == LineEnd::drop && sign != '+') {
      accept("\n");
    }
  }

  void skip_comment() {
    rest_ = skip_sign(rest_);
    const size_t end = rest_.find("#}");
    if (end == std::string_view::npos) fail_here("a comment is not closed");
    const char sign = end > 0 ? rest_[end - 1] : ' ';
    take(end + 2);
    trim_after_tag(sign, LineEnd::drop);
  }

  void lex_raw(size_t opening_size) {
    trim_after_tag(take(opening_size)[opening_size - 3], LineEnd::keep);
    size_t end = find_tag(rest_, 0);
    while (end < rest_.size() && tag_size(rest_.substr(end), "endraw") == 0) end = find_tag(rest_, end + 1);
    if (end == rest_.size()) fail_here("a raw block is not closed");
    lex_text(end);
    const size_t closing_size = tag_size(rest_, "endraw");
    trim_after_tag(take(closing_size)[closing_size - 3], LineEnd::drop);
  }

  void lex_tag() {
    const bool is_block = peek(1) == '%';
    const std::string_view closing = is_block ? "%}" : "}}";
    emit(is_block ? Type::statement : Type::print, take(2));
    rest_ = skip_sign(rest_);
    int open_braces = 0;  // whose own }} does not close the tag
    for (take_while(is_space); open_braces > 0 || !skip_sign(rest_).starts_with(closing); take_while(is_space)) {
      if (rest_.empty()) fail_here("a tag is not closed");
      if (peek() == '{') ++open_braces;
      if (peek() == '}') --open_braces;
      lex_inside_tag();
    }
    const char sign = peek();
    rest_ = skip_sign(rest_);
    emit(Type::close, take(2));
    trim_after_tag(sign, is_block ? LineEnd::drop : LineEnd::keep);
  }

  void lex_inside_tag() {
    if (peek() == '\'' || peek() == '"') return lex_string();
    if (is_digit(peek())) return lex_number();
    if (is_name_part(peek())) return emit(Type::name, take_while(is_name_part));
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (accept(pair)) return emit(Type::symbol, pair);
    }
    emit(Type::symbol, take(first_character(rest_).size));
  }

  void lex_number() {
    const auto digits = [&] {
      return replace_all(take_while([](char32_t c) { return is_digit(c) || c == '_'; }), "_", "");
    };
    const bool is_index = lexemes_.back().type == Type::symbol && lexemes_.back().text == ".";  // rows.0.1 has no float
    std::string text = digits();
    const size_t whole_size = text.size();
    if (!is_index && peek() == '.' && is_digit(peek(1))) {
      text += take(1);
      text += digits();
    }
    const size_t exponent = peek(1) == '-' || peek(1) == '+' ? 2 : 1;
    if ((peek() == 'e' || peek() == 'E') && is_digit(peek(exponent))) {
      text += take(exponent);
      text += digits();
    }
    emit(text.size() == whole_size ? Type::integer : Type::real, text);
  }

  void lex_string() {
    const std::string_view quote = take(1);
    std::string text;
    while (!accept(quote)) {
      if (rest_.empty()) fail_here("a string is not closed");
      if (accept("\\")) {
        lex_escape(text);
      } else {
        text += take(1);
      }
    }
    emit(Type::string, text);
  }

  void lex_escape(std::string& out) {
    constexpr std::string_view kLetters = "abfnrtv\\'\"";
    constexpr std::string_view kMeanings = "\a\b\f\n\r\t\v\\'\"";
    if (const size_t letter = kLetters.find(peek()); letter != std::string_view::npos) {
      out += kMeanings[letter];
      take(1);
    } else if (peek() == 'x' || peek() == 'u' || peek() == 'U') {
      const char form = take(1)[0];
      lex_code(out, form == 'x' ? 2 : form == 'u' ? 4 : 8, 16);
    } else if (peek() >= '0' && peek() <= '7') {
      lex_code(out, std::min<size_t>({3, rest_.size(), rest_.substr(0, 3).find_first_not_of("01234567")}), 8);
    } else if (!accept("\n")) {
      out += '\\';
    }
  }

  void lex_code(std::string& out, size_t size, int base) {
    const std::string_view digits = take(size);
    uint32_t code = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, base).ptr;
    if (static_cast<size_t>(end - digits.data()) != size || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
      fail_here("an escape in a string names no character");
    }
    append_utf8(out, code);
  }

  std::string_view rest_;
  std::vector<Lexeme> lexemes_;
  int line_ = 1;
  bool at_line_start_ = true;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) {
  std::string text = unify_line_ends(repair_utf8(source));
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text).run();
}

}  // namespace tidepool::jinja

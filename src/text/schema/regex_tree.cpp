#include "text/schema/regex_tree.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>
#include <optional>
#include <utility>

#include "text/unicode.h"

namespace tidepool::schema {
namespace {

using Codes = std::vector<CodeRange>;

Codes merged(Codes codes) {
  std::ranges::sort(codes);
  Codes out;
  for (const CodeRange& range : codes) {
    if (out.empty() || range.first > out.back().last + 1) out.push_back(range);
    out.back().last = std::max(out.back().last, range.last);
  }
  return out;
}

Codes complement(const Codes& codes) {
  Codes out;
  char32_t next = 0;
  for (const CodeRange& range : merged(codes)) {
    if (range.first > next) out.push_back({next, range.first - 1});
    next = range.last + 1;
  }
  if (next <= kLastCode) out.push_back({next, kLastCode});
  return out;
}

RegexTree one_of(Codes codes) { return {.kind = RegexTree::Kind::character, .codes = merged(std::move(codes))}; }
RegexTree any_text() { return {.kind = RegexTree::Kind::repeat, .children = {one_of({{0, kLastCode}})}}; }

// PCRE2 has limited the depth of the groups.
class RegexParser {
 public:
  RegexParser(std::string_view pattern, bool& exact, int64_t& steps) : rest_(pattern), exact_(exact), steps_(steps) {}

  RegexTree parse() {
    RegexTree tree = choice();
    if (understood_ && rest_.empty()) return tree;
    exact_ = false;
    return {};
  }

 private:
  using Kind = RegexTree::Kind;

  bool take(std::string_view text) {
    const bool found = rest_.starts_with(text);
    if (found) rest_.remove_prefix(text.size());
    return found;
  }

  char32_t take_character() {
    if (rest_.empty() || (steps_ -= kStepsPerCharacter) < 0) return give_up(), 0;
    const Utf8Character character = first_character(rest_);
    rest_.remove_prefix(character.size);
    return character.code;
  }

  std::optional<size_t> take_number(int base, size_t most_digits = 20) {
    size_t number = 0;
    const auto [end, error] =
        std::from_chars(rest_.data(), rest_.data() + std::min(most_digits, rest_.size()), number, base);
    rest_.remove_prefix(end - rest_.data());
    return error == std::errc() ? std::optional(number) : std::nullopt;
  }

  std::string_view take_through(char last) {
    const std::string_view text = rest_.substr(0, rest_.find(last) + 1);
    rest_.remove_prefix(text.size());
    return text;
  }

  void give_up() {
    understood_ = false;
    rest_ = {};
  }

  RegexTree loosely(RegexTree tree) {
    exact_ = false;
    return tree;
  }

  RegexTree choice() {
    RegexTree tree{.kind = Kind::choice};
    do {
      RegexTree& sequence = tree.children.emplace_back();
      while (!rest_.empty() && rest_.front() != '|' && rest_.front() != ')')
        sequence.children.push_back(repeated(atom()));
    } while (take("|"));
    return tree.children.size() == 1 ? std::move(tree.children.front()) : std::move(tree);
  }

  RegexTree repeated(RegexTree item) {
    RegexTree tree{.kind = Kind::repeat};
    if (take("+")) {
      tree.least = 1;
    } else if (take("?")) {
      tree.most = 1;
    } else if (const std::string_view before = rest_; take("{")) {
      const std::optional<size_t> least = take_number(10);
      tree.least = least.value_or(0);
      tree.most = take(",") ? take_number(10).value_or(SIZE_MAX) : tree.least;
      if (!least || !take("}")) return rest_ = before, item;  // a plain brace
    } else if (!take("*")) {
      return item;
    }
    if (!take("?") && take("+")) exact_ = false;
    tree.children.push_back(std::move(item));
    return tree;
  }

  RegexTree atom() {
    if (take("^") || take("\\A")) return {.kind = Kind::start};
    if (take("$") || take("\\Z") || take("\\z")) return {.kind = Kind::end};
    if (take(".")) return one_of(complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}));
    if (take("(")) return group();
    if (take("[\\s\\S]") || take("[\\S\\s]")) return one_of({{0, kLastCode}});
    if (take("[")) return character_class();
    if (take("\\b") || take("\\B")) return loosely({});
    if (take("\\k<")) return take_through('>'), loosely(any_text());
    if (rest_.size() > 1 && rest_[0] == '\\' && rest_[1] >= '1' && rest_[1] <= '9')
      return take("\\"), take_number(10), loosely(any_text());
    return one_of(character(false));
  }

  RegexTree group() {
    const bool looks = take("?=") || take("?!") || take("?<=") || take("?<!");
    if (!looks && (take("?<") || take("?P<"))) {
      take_through('>');
    } else if (!looks && !take("?:") && (take("?") || take("*"))) {
      give_up();  // flags and verbs
    }
    RegexTree tree = choice();
    take(")");
    return looks ? loosely({}) : std::move(tree);
  }

  RegexTree character_class() {
    const bool negated = take("^");
    const auto single = [](const Codes& codes) { return codes.size() == 1 && codes[0].first == codes[0].last; };
    Codes all;
    while (understood_ && !take("]")) {
      if (take("[:")) give_up();  // POSIX's names
      Codes codes = character(negated);
      if (single(codes) && !rest_.starts_with("-]") && take("-")) {
        const Codes last = character(negated);
        if (single(last)) codes[0].last = last[0].last;
        if (!single(last)) all.push_back({'-', '-'}), all.insert(all.end(), last.begin(), last.end());
      }
      all.insert(all.end(), codes.begin(), codes.end());
    }
    return one_of(negated ? complement(all) : all);
  }

  // A character or an escape. `excluded` says that it stands in a negated class.
  Codes character(bool excluded) {
    const std::string_view begin = rest_;
    const bool escaped = take("\\");
    char32_t code = take_character();
    if (!escaped || code >= 0x80 || std::isalnum(static_cast<int>(code)) == 0) return {{code, code}};

    constexpr std::string_view kLetters = "0bfnrt";
    constexpr std::u32string_view kMeanings(U"\0\b\f\n\r\t", 6);
    const auto letter = static_cast<char>(code);
    if (std::string_view("dDsSwW").find(letter) != std::string_view::npos) return shorthand(letter, excluded);
    if (letter == 'p' || letter == 'P') {
      rest_.starts_with('{') ? void(take_through('}')) : void(take_character());
      const auto [known, is_new] = properties_.try_emplace(begin.substr(0, begin.size() - rest_.size()));
      steps_ -= is_new ? kStepsPerLookup : kStepsPerCharacter * std::ssize(known->second);
      if (steps_ < 0) return give_up(), Codes();
      if (is_new) known->second = property_ranges(known->first);
      return known->second;
    }
    if (letter == 'u' || letter == 'x') {
      const bool braces = take("{");
      code = take_number(16, braces ? 6 : letter == 'u' ? 4 : 2).value_or(kLastCode + 1);
      if (code > kLastCode || (braces && !take("}"))) give_up();
    } else if (const size_t at = kLetters.find(letter); at != std::string_view::npos) {
      code = letter == '0' ? take_number(8, 2).value_or(0) : kMeanings[at];
    } else {
      give_up();
    }
    return {{code, code}};
  }

  // Dialects differ beyond ASCII. What is let through here is a match in all of them, or else `exact` is cleared.
  Codes shorthand(char letter, bool excluded) {
    const bool inverse = letter < 'a';
    Codes codes = {{'0', '9'}};
    if (letter == 'w' || letter == 'W') codes.insert(codes.end(), {{'A', 'Z'}, {'_', '_'}, {'a', 'z'}});
    if (letter == 's' || letter == 'S') {
      codes = {{'\t', '\r'}, {' ', ' '}};
      if (inverse != excluded) {
        codes.insert(codes.end(), {{0x1C, 0x1F}, {0x2000, 0x200A}, {0x2028, 0x2029}});
        for (const char32_t code : {0x85, 0xA0, 0x1680, 0x180E, 0x202F, 0x205F, 0x3000, 0xFEFF})
          codes.push_back({code, code});
      }
    } else if (inverse != excluded) {
      exact_ = false;
    }
    return inverse ? complement(codes) : codes;
  }

  static constexpr int kStepsPerCharacter = 8;
  static constexpr int kStepsPerLookup = 400'000;  // of a property, which takes milliseconds

  std::string_view rest_;
  bool& exact_;
  int64_t& steps_;
  bool understood_ = true;
  std::map<std::string_view, Codes> properties_;
};

}  // namespace

RegexTree parse_regex(std::string_view pattern, bool& exact, int64_t& steps) {
  return RegexParser(pattern, exact, steps).parse();
}

}  // namespace tidepool::schema

#include "text/jinja/parser.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/printable.h"
#include "text/jinja/lexer.h"
#include "text/jinja/nesting.h"

namespace tidepool::jinja {
namespace {

using Node = Expression::Type;
using Type = Lexeme::Type;
using Words = std::initializer_list<std::string_view>;

constexpr size_t kLongestSource = 1 << 20;
constexpr int kDeepestNesting = 100;     // of blocks and brackets
constexpr int kDeepestExpression = 256;  // a chain such as a + b + c is as deep as it is long

void adopt(Expression& parent, Expression operand) {
  parent.depth = std::max(parent.depth, operand.depth + 1);
  if (parent.depth > kDeepestExpression) fail("an expression is too long");
  parent.operands.push_back(std::move(operand));
}

class Cursor {
 public:
  explicit Cursor(std::vector<Lexeme> lexemes) : lexemes_(std::move(lexemes)) {}

  const Lexeme& peek(size_t ahead = 0) const { return lexemes_[std::min(next_ + ahead, lexemes_.size() - 1)]; }
  bool at(Type type) const { return peek().type == type; }

  // A word is a name or a symbol.
  bool at(std::string_view word, size_t ahead = 0) const {
    const Lexeme& lexeme = peek(ahead);
    return (lexeme.type == Type::name || lexeme.type == Type::symbol) && lexeme.text == word;
  }

  bool at_any(Words words, size_t ahead = 0) const {
    return std::ranges::any_of(words, [&](std::string_view word) { return at(word, ahead); });
  }

  const std::string& take() {
    const Lexeme& lexeme = peek();
    ++next_;
    return lexeme.text;
  }

  bool accept(std::string_view word) { return at(word) && !take().empty(); }

  void expect(std::string_view word) {
    if (!accept(word)) fail_expected(fmt::format("'{}'", word));
  }

  const std::string& expect_name() {
    if (!at(Type::name)) fail_expected("a name");
    return take();
  }

  void expect_close() {
    if (!at(Type::close)) fail_expected("the end of the tag");
    take();
  }

  [[noreturn]] void fail_expected(std::string_view wanted) const {
    if (at(Type::end)) fail("expected {} before the end", wanted);
    fail("expected {}, got '{}'", wanted, printable(peek().text));
  }

 private:
  std::vector<Lexeme> lexemes_;
  size_t next_ = 0;
};

// Recursive descent, with a function for each level of precedence from the loosest to the tightest.
class ExpressionParser {
 public:
  explicit ExpressionParser(Cursor& cursor) : cursor_(cursor) {}

  using Rule = Expression (ExpressionParser::*)();

  Expression node(Node type, std::string_view name = {}) const {
    return {.type = type, .name = std::string(name), .line = cursor_.peek().line};
  }

  Expression node(Node type, std::string_view name, Expression first) const {
    Expression result = node(type, name);
    adopt(result, std::move(first));
    return result;
  }

  Expression literal(Value value) const { return {.value = std::move(value), .line = cursor_.peek().line}; }

  // One item, or a tuple without brackets.
  Expression sequence(Rule item = &ExpressionParser::conditional) {
    Expression first = (this->*item)();
    if (!cursor_.at(",")) return first;
    Expression tuple = node(Node::tuple, {}, std::move(first));
    while (cursor_.accept(",") && !cursor_.at(")") && !cursor_.at(Type::close)) adopt(tuple, (this->*item)());
    return tuple;
  }

  Expression conditional() {
    const Nesting nesting(depth_, kDeepestNesting);
    Expression result = disjunction();
    while (cursor_.accept("if")) {
      Expression choice = node(Node::conditional, {}, disjunction());
      adopt(choice, std::move(result));
      adopt(choice, cursor_.accept("else") ? conditional() : literal({}));
      result = std::move(choice);
    }
    return result;
  }

  Expression disjunction() { return chain(Node::disjunction, {"or"}, &ExpressionParser::conjunction); }

  // What `set` or `for` assigns to.
  Expression target() {
    const Nesting nesting(depth_, kDeepestNesting);
    if (cursor_.accept("(")) {
      Expression inner = sequence(&ExpressionParser::target);
      cursor_.expect(")");
      return inner;
    }
    Expression variable = node(Node::variable, cursor_.expect_name());
    return cursor_.accept(".") ? node(Node::attribute, cursor_.expect_name(), std::move(variable)) : variable;
  }

  Expression filter(Expression subject) {
    Expression result = node(Node::filter, cursor_.expect_name(), std::move(subject));
    if (cursor_.accept("(")) items(result, ")", &ExpressionParser::argument);
    return result;
  }

  Expression parameters() {
    Expression result = node(Node::tuple);
    cursor_.expect("(");
    items(result, ")", &ExpressionParser::parameter);
    return result;
  }

 private:
  Expression chain(Node type, Words operators, Rule operand) {
    Expression left = (this->*operand)();
    while (cursor_.at_any(operators)) {
      left = node(type, cursor_.take(), std::move(left));
      adopt(left, (this->*operand)());
    }
    return left;
  }

  void items(Expression& parent, std::string_view closing, Rule item) {
    while (!cursor_.accept(closing)) {
      adopt(parent, (this->*item)());
      if (parent.type == Node::dict) {
        cursor_.expect(":");
        adopt(parent, (this->*item)());
      }
      if (!cursor_.at(closing) && !cursor_.accept(",")) cursor_.fail_expected(fmt::format("',' or '{}'", closing));
    }
  }

  Expression parameter() {
    const std::string& name = cursor_.expect_name();
    return node(Node::keyword, name, cursor_.accept("=") ? conditional() : literal({}));
  }

  Expression argument() { return cursor_.at("=", 1) ? parameter() : conditional(); }

  Expression conjunction() { return chain(Node::conjunction, {"and"}, &ExpressionParser::negation); }

  Expression negation() {
    if (!cursor_.accept("not")) return comparison();
    const Nesting nesting(depth_, kDeepestNesting);
    return node(Node::negation, {}, negation());
  }

  Expression comparison() {
    const auto at_operator = [&] {
      return cursor_.at_any({"==", "!=", "<", "<=", ">", ">=", "in"}) || (cursor_.at("not") && cursor_.at("in", 1));
    };
    Expression first = sum();
    if (!at_operator()) return first;
    Expression result = node(Node::comparison, {}, std::move(first));
    while (at_operator()) {
      std::string name = cursor_.take();
      if (name == "not") name += " " + cursor_.take();
      adopt(result, node(Node::keyword, name, sum()));
    }
    return result;
  }

  Expression sum() { return chain(Node::arithmetic, {"+", "-"}, &ExpressionParser::concatenation); }
  Expression concatenation() { return chain(Node::arithmetic, {"~"}, &ExpressionParser::product); }
  Expression product() { return chain(Node::arithmetic, {"*", "/", "//", "%"}, &ExpressionParser::power); }
  Expression power() { return chain(Node::arithmetic, {"**"}, &ExpressionParser::filtered); }

  Expression filtered() {
    Expression result = with_sign();
    while (cursor_.at_any({"|", "is"}))
      result = cursor_.take() == "|" ? filter(std::move(result)) : test(std::move(result));
    return result;
  }

  Expression test(Expression subject) {
    const bool is_negated = cursor_.accept("not");
    Expression result = node(Node::test, cursor_.expect_name(), std::move(subject));
    const bool at_value = cursor_.at(Type::symbol)
                              ? cursor_.at_any({"[", "{"})
                              : !cursor_.at(Type::close) && !cursor_.at_any({"else", "or", "and", "if"});
    if (cursor_.accept("(")) {
      items(result, ")", &ExpressionParser::argument);
    } else if (at_value) {
      adopt(result, postfixed());
    }
    return is_negated ? node(Node::negation, {}, std::move(result)) : result;
  }

  Expression with_sign() {
    if (!cursor_.at_any({"-", "+"})) return postfixed();
    const Nesting nesting(depth_, kDeepestNesting);
    Expression result = node(Node::arithmetic, cursor_.take(), literal(int64_t{0}));
    adopt(result, with_sign());
    return result;
  }

  Expression postfixed() {
    Expression result = primary();
    while (true) {
      if (cursor_.accept("(")) {
        result = node(Node::call, {}, std::move(result));
        items(result, ")", &ExpressionParser::argument);
      } else if (cursor_.accept("[")) {
        result = subscript(std::move(result));
      } else if (!cursor_.accept(".")) {
        return result;
      } else if (cursor_.at(Type::integer)) {
        result = node(Node::item, {}, std::move(result));
        adopt(result, primary());
      } else {
        result = node(Node::attribute, cursor_.expect_name(), std::move(result));
      }
    }
  }

  Expression subscript(Expression object) {
    const auto bound = [&] { return cursor_.at_any({":", "]"}) ? literal(nullptr) : conditional(); };
    Expression result = node(Node::item, {}, std::move(object));
    adopt(result, bound());
    if (cursor_.accept(":")) {
      result.type = Node::slice;
      adopt(result, bound());
      adopt(result, cursor_.accept(":") ? bound() : literal(nullptr));
    }
    cursor_.expect("]");
    return result;
  }

  Expression primary() {
    if (cursor_.at(Type::integer)) return number<int64_t>();
    if (cursor_.at(Type::real)) return number<double>();
    if (cursor_.at(Type::string)) {
      std::string text;
      while (cursor_.at(Type::string)) text += cursor_.take();
      return literal(make_text(text));
    }
    if (cursor_.accept("true") || cursor_.accept("True")) return literal(true);
    if (cursor_.accept("false") || cursor_.accept("False")) return literal(false);
    if (cursor_.accept("none") || cursor_.accept("None")) return literal(nullptr);
    if (cursor_.at(Type::name)) return node(Node::variable, cursor_.take());
    if (cursor_.accept("(")) {
      Expression inner = cursor_.at(")") ? node(Node::tuple) : sequence();
      cursor_.expect(")");
      return inner;
    }
    if (!cursor_.at_any({"[", "{"})) cursor_.fail_expected("an expression");
    Expression result = node(cursor_.take() == "[" ? Node::list : Node::dict);
    items(result, result.type == Node::list ? "]" : "}", &ExpressionParser::conditional);
    return result;
  }

  template <typename Number>
  Expression number() {
    const std::string& digits = cursor_.take();
    Number value = 0;
    if (std::from_chars(digits.data(), digits.data() + digits.size(), value).ec != std::errc()) {
      fail("the number {} is too large", printable(digits));
    }
    return literal(value);
  }

  Cursor& cursor_;
  int depth_ = 0;
};

class StatementParser {
 public:
  explicit StatementParser(Cursor& cursor) : cursor_(cursor), expressions_(cursor) {}

  // Up to a tag that starts with one of `ends`, whose word is left to read; with none, up to the end of the source.
  Block block(Words ends) {
    const Nesting nesting(depth_, kDeepestNesting);
    Block statements;
    while (!cursor_.at(Type::end)) {
      if (cursor_.at(Type::text)) {
        statements.push_back(print(expressions_.literal(make_text(cursor_.take()))));
        continue;
      }
      const bool is_print = cursor_.at(Type::print);
      cursor_.take();
      if (!is_print && cursor_.at_any(ends)) return statements;
      statements.push_back(is_print ? print(expressions_.sequence()) : statement());
      cursor_.expect_close();
    }
    if (ends.size() > 0) cursor_.fail_expected(fmt::format("'{}'", *std::rbegin(ends)));
    return statements;
  }

 private:
  using Form = Statement::Type;

  static Statement print(Expression value) {
    Statement result{Form::print};
    result.expressions.push_back(std::move(value));
    return result;
  }

  // Closes the open tag and reads a block. Returns the word that ends it.
  const std::string& body(Statement& owner, Words ends) {
    cursor_.expect_close();
    owner.blocks.push_back(block(ends));
    return cursor_.take();
  }

  // Leaves the statement's last tag open.
  Statement statement() {
    const std::string& word = cursor_.expect_name();
    if (word == "if") return branch();
    if (word == "for") return loop();
    if (word == "set") return set();
    if (word == "macro") return macro();
    if (word == "filter") {
      Statement result = print(filters(expressions_.filter(expressions_.node(Node::block_text))));
      body(result, {"endfilter"});
      return result;
    }
    if (word == "generation") {
      Statement result{Form::scope};
      body(result, {"endgeneration"});
      return result;
    }
    if (in_loop_ && (word == "break" || word == "continue"))
      return {word == "break" ? Form::break_loop : Form::continue_loop};
    fail("the statement '{}' is misplaced or not supported", printable(word));
  }

  Statement branch() {
    Statement result{Form::branch};
    std::string_view end = "elif";
    while (end == "elif") {
      result.expressions.push_back(expressions_.sequence(&ExpressionParser::disjunction));
      end = body(result, {"elif", "else", "endif"});
    }
    if (end == "else") body(result, {"endif"});
    return result;
  }

  Statement loop() {
    Statement result{Form::loop};
    Expression target = expressions_.sequence(&ExpressionParser::target);
    cursor_.expect("in");
    result.expressions.push_back(expressions_.sequence(&ExpressionParser::disjunction));
    result.expressions.push_back(std::move(target));
    if (cursor_.accept("if")) result.expressions.push_back(expressions_.conditional());
    const bool was_in_loop = std::exchange(in_loop_, true);
    const std::string& end = body(result, {"else", "endfor"});
    in_loop_ = was_in_loop;
    if (end == "else") body(result, {"endfor"});
    return result;
  }

  Statement set() {
    Statement result{Form::set};
    Expression target = expressions_.sequence(&ExpressionParser::target);
    const bool has_body = !cursor_.accept("=");
    result.expressions.push_back(has_body ? filters(expressions_.node(Node::block_text)) : expressions_.sequence());
    result.expressions.push_back(std::move(target));
    if (has_body) body(result, {"endset"});
    return result;
  }

  Statement macro() {
    Statement result{Form::macro};
    result.expressions.push_back(expressions_.node(Node::variable, cursor_.expect_name()));
    result.expressions.push_back(expressions_.parameters());
    const bool was_in_loop = std::exchange(in_loop_, false);
    body(result, {"endmacro"});
    in_loop_ = was_in_loop;
    return result;
  }

  Expression filters(Expression subject) {
    while (cursor_.accept("|")) subject = expressions_.filter(std::move(subject));
    return subject;
  }

  Cursor& cursor_;
  ExpressionParser expressions_;
  int depth_ = 0;
  bool in_loop_ = false;
};

}  // namespace

Block parse(std::string_view source) {
  if (source.size() > kLongestSource) fail("it is longer than {} bytes", kLongestSource);
  Cursor cursor(lex(source));
  try {
    return StatementParser(cursor).block({});
  } catch (const Error& error) {
    fail("line {}: {}", cursor.peek().line, error.what());
  }
}

}  // namespace tidepool::jinja

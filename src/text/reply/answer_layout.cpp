#include "text/reply/answer_layout.h"

#include <initializer_list>
#include <utility>

#include "text/reply/call_reader.h"

namespace tidepool {
namespace {

constexpr size_t kMostBlanksInMarkup = 2;
constexpr size_t kMostBlanksInList = 8;  // which some models indent
constexpr size_t kCallIdSize = 9;
constexpr std::string_view kBareCall = R"({"name":)";

// Each function adds parts after the part `from`, and returns the last of them.
class LayoutBuilder {
 public:
  using Kind = schema::Part::Kind;

  LayoutBuilder(const AnswerForm& form, std::span<const schema::Choices* const> arguments)
      : form_(form),
        arguments_(arguments),
        trigger_(form.syntax == CallSyntax::bare_json ? kBareCall : call_tags(form.syntax).open) {}

  schema::Layout build(const schema::Choices* answer) && {
    const bool required = form_.calls == AnswerForm::Calls::required && !arguments_.empty();
    if (!required && !form_.schema && !form_.grammar) {
      const int prose = add(0, {Kind::prose, std::string(trigger_)});
      if (arguments_.empty()) return std::move(layout_);
      const int called = calls(prose);
      form_.one_call ? end(blanks(called)) : link(called, prose);
      return std::move(layout_);
    }
    const int start = add(0, {Kind::run, "\n", {0, 2}});
    if (answer != nullptr && !required) end(value(start, answer, schema::Notation::json));
    if (arguments_.empty()) return std::move(layout_);
    const int opened = literal(start, trigger_);
    const int called = calls(opened);
    end(blanks(called));
    if (!form_.one_call && !lists_calls(form_.syntax))
      link(form_.syntax == CallSyntax::bare_json ? add(called, {Kind::run, "; \n", {0, 2}}) : blanks(called), opened);
    return std::move(layout_);
  }

 private:
  void link(int from, int to) { layout_[from].next.push_back(to); }

  int add_unlinked(schema::Part part) {
    layout_.push_back(std::move(part));
    return static_cast<int>(layout_.size()) - 1;
  }

  int add(int from, schema::Part part) {
    const int added = add_unlinked(std::move(part));
    link(from, added);
    return added;
  }

  void end(int from) { add(from, {Kind::end}); }
  int literal(int from, std::string_view text) { return add(from, {Kind::literal, std::string(text)}); }
  int blanks(int from) {
    return add(from, {Kind::run, " \n", {0, lists_calls(form_.syntax) ? kMostBlanksInList : kMostBlanksInMarkup}});
  }

  int value(int from, const schema::Choices* choices, schema::Notation notation) {
    return add(from, {.kind = Kind::value, .choices = choices, .notation = notation});
  }

  // With room for blanks before each.
  int words(int from, std::initializer_list<std::string_view> texts) {
    for (const std::string_view text : texts) from = literal(blanks(from), text);
    return from;
  }

  // Any tool's arguments. `head(from, name)` adds what leads to them.
  template <typename Head>
  int any_tool(int from, schema::Notation notation, const Head& head) {
    const int joined = add_unlinked({.kind = Kind::literal});
    for (size_t i = 0; i < arguments_.size(); ++i)
      link(value(head(from, form_.tools[i].name), arguments_[i], notation), joined);
    return joined;
  }

  // From after `"name":`.
  int json_call(int from, std::string_view key) {
    const auto head = [&](int at, const std::string& name) {
      return blanks(words(literal(at, as_json_string(name)), {",", key}));
    };
    return words(any_tool(blanks(from), schema::Notation::json, head), {"}"});
  }

  // From after the trigger: one call, or one list of them.
  int calls(int from) {
    using enum schema::Notation;
    const std::string_view close = call_tags(form_.syntax).close;
    const auto name_then = [&](std::string_view mark) {
      return [this, mark](int at, const std::string& name) { return literal(at, name + std::string(mark)); };
    };
    switch (form_.syntax) {
      case CallSyntax::xml:
        return words(any_tool(words(from, {kFunctionOpen}), xml, name_then(">")), {close});
      case CallSyntax::arg_tags:
        return any_tool(from, arg_tags, name_then(""));
      case CallSyntax::gemma:
        return literal(any_tool(literal(from, kGemmaCall), gemma, name_then("")), close);
      case CallSyntax::named_json:
        return any_tool(from, json, [&](int at, const std::string& name) {
          const int named = literal(at, name);
          const int marked = literal(named, "[ARGS]");
          const std::string id_characters = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
          link(add(literal(named, "[CALL_ID]"), {Kind::run, id_characters, {kCallIdSize, kCallIdSize}}), marked);
          return marked;
        });
      case CallSyntax::bare_json:
        return json_call(from, R"("parameters":)");
      case CallSyntax::json_list:
      case CallSyntax::granite: {
        const int item = literal(words(from, {"["}), "");
        const int called = json_call(words(item, {"{", R"("name":)"}), R"("arguments":)");
        if (!form_.one_call) link(literal(called, ","), item);
        return words(called, {close});
      }
      case CallSyntax::tagged_json:
        break;
    }
    return words(json_call(words(from, {"{", R"("name":)"}), R"("arguments":)"), {close});
  }

  const AnswerForm& form_;
  std::span<const schema::Choices* const> arguments_;
  std::string_view trigger_;
  schema::Layout layout_ = schema::Layout(1);
};

}  // namespace

schema::Layout lay_out(const AnswerForm& form, const schema::Choices* answer,
                       std::span<const schema::Choices* const> arguments) {
  return LayoutBuilder(form, arguments).build(answer);
}

}  // namespace tidepool

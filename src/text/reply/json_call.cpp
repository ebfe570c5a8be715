#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "text/reply/call_reader.h"
#include "text/reply/markers.h"

namespace tidepool {
namespace {

using Json = nlohmann::json;
using enum ReplyPiece::Kind;

std::string unquoted(std::string_view literal) {
  const Json value = Json::parse(literal, nullptr, false);
  return value.is_string() ? value.get<std::string>() : std::string();
}

// Scans the object byte by byte, and passes its arguments on as the model spelled them.
class JsonCall final : public CallReader {
 public:
  JsonCall(CallSyntax syntax, std::span<const Tool> tools)
      : syntax_(syntax), tools_(tools), bare_(syntax == CallSyntax::bare_json) {}

  Result read(std::string_view& text, ReplyPieces& out) override {
    if (syntax_ == CallSyntax::named_json && !named_) {
      if (const Result result = read_name(text, out); !named_) return result;
    }
    for (; !text.empty(); text.remove_prefix(1)) {
      const char c = text.front();
      if (closers_.empty() && c == '[' && lists_calls(syntax_)) continue;
      if (closers_.empty() && c != '{' && kBlanks.find(c) == std::string_view::npos) return Result::not_a_call;
      // Models sometimes go on to the closing tag with a brace missing.
      const bool breaks_off = !in_string_ && c == '<';
      if (!breaks_off) take(c, out);
      if (refused_ || (!named_ && (breaks_off || ended_))) return Result::not_a_call;
      if (!breaks_off && !ended_ && !(syntax_ == CallSyntax::named_json && has_arguments_)) continue;
      text.remove_prefix(breaks_off ? 0 : 1);
      close({}, out);
      return Result::done;
    }
    return Result::more;
  }

  void close(std::string_view /*rest*/, ReplyPieces& out) override {
    if (in_string_ && escaping_) take('\\', out);
    if (in_string_) take('"', out);
    while (!closers_.empty()) take(closers_.back(), out);
    if (!has_arguments_) add_piece(out, arguments, "{}");
  }

  bool named() const override { return named_; }

 private:
  // Goes on as if an object had given the name and were at its arguments.
  Result read_name(std::string_view& text, ReplyPieces& out) {
    constexpr std::string_view kId = "[CALL_ID]";
    constexpr std::string_view kArguments = "[ARGS]";
    const std::string_view head = after_blanks(text);
    const std::string_view name = head.substr(0, name_size(head));
    std::string_view rest = head.substr(name.size());
    if (rest.starts_with(kId)) rest.remove_prefix(kId.size() + name_size(rest.substr(kId.size())));
    if (name.empty() || !rest.starts_with(kArguments))
      return kId.starts_with(rest) || kArguments.starts_with(rest) ? Result::more : Result::not_a_call;
    text = rest.substr(kArguments.size());
    add_piece(out, call, name);
    named_ = in_value_ = true;
    closers_ = "}";
    key_ = "arguments";
    return Result::more;
  }

  bool at_arguments() const { return in_value_ && (key_ == "arguments" || key_ == "parameters") && !has_arguments_; }

  void take(char c, ReplyPieces& out) {
    const bool was_in_string = in_string_;
    const size_t depth = closers_.size();
    if (in_string_) {
      in_string_ = escaping_ || c != '"';
      escaping_ = !escaping_ && c == '\\';
    } else if (c == '"') {
      in_string_ = true;
    } else if (c == '{' || c == '[') {
      closers_ += c == '{' ? '}' : ']';
    } else if ((c == '}' || c == ']') && depth > 0) {
      closers_.pop_back();
      ended_ = closers_.empty();
    }

    const bool nested = depth > 1 || closers_.size() > 1;
    if (!nested && !was_in_string && !in_string_) {
      if (c == ':' || c == ',') in_value_ = c == ':';
      return;
    }
    // JSON allows no raw line end in a string, but models write them.
    item_ += was_in_string && static_cast<unsigned char>(c) < ' ' ? escaped_for_json({&c, 1}) : std::string(1, c);
    if (nested && at_arguments()) pass_on(std::exchange(item_, {}), out);
    if (closers_.size() == 1 && !in_string_) end_item(nested, out);
  }

  void end_item(bool nested, ReplyPieces& out) {
    const std::string text = nested ? std::string() : unquoted(item_);
    item_.clear();
    if (!in_value_) {
      key_ = text;
      refused_ = bare_ && !named_ && key_ != "name" && key_ != "type" && key_ != "parameters" && key_ != "arguments";
    } else if (at_arguments()) {
      pass_on(text, out);  // some models put the object in a string
      has_arguments_ = nested || !text.empty();
    } else if (key_ == "name" && !named_) {
      refused_ = text.empty() || (bare_ && std::ranges::count(tools_, text, &Tool::name) == 0);
      if (refused_) return;
      named_ = true;
      add_piece(out, call, text);
      pass_on(std::exchange(early_arguments_, {}), out);
    }
  }

  void pass_on(std::string_view text, ReplyPieces& out) {
    if (named_) return add_piece(out, arguments, text);
    early_arguments_ += text;
  }

  CallSyntax syntax_;
  std::span<const Tool> tools_;
  bool bare_;
  std::string closers_;  // of the open brackets
  bool in_string_ = false;
  bool escaping_ = false;
  bool in_value_ = false;  // of the outer object, like the next two
  std::string key_;
  std::string item_;
  std::string early_arguments_;  // that came before the name
  bool has_arguments_ = false;
  bool named_ = false;
  bool refused_ = false;
  bool ended_ = false;
};

}  // namespace

std::unique_ptr<CallReader> read_json_call(CallSyntax syntax, std::span<const Tool> tools) {
  return std::make_unique<JsonCall>(syntax, tools);
}

}  // namespace tidepool

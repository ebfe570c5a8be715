#include "text/reply/call_reader.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "text/reply/markers.h"

namespace tidepool {
namespace {

using Json = nlohmann::json;
using enum ReplyPiece::Kind;

constexpr size_t kLongestName = 256;

std::string as_json_string(std::string_view text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string escaped(std::string_view text) {
  const std::string quoted = as_json_string(text);
  return quoted.substr(1, quoted.size() - 2);
}

std::string unquoted(std::string_view literal) {
  const Json value = Json::parse(literal, nullptr, false);
  return value.is_string() ? value.get<std::string>() : std::string();
}

// Scans the object byte by byte, and passes its arguments on as the model spelled them.
class JsonCall final : public CallReader {
 public:
  JsonCall(std::span<const Tool> tools, bool bare) : tools_(tools), bare_(bare) {}

  Result read(std::string_view& text, ReplyPieces& out) override {
    for (; !text.empty(); text.remove_prefix(1)) {
      const char c = text.front();
      if (closers_.empty() && c != '{' && kBlanks.find(c) == std::string_view::npos) return Result::not_a_call;
      // Models sometimes go on to the closing tag with a brace missing.
      const bool breaks_off = !in_string_ && c == '<';
      if (!breaks_off) take(c, out);
      if (refused_ || (!named_ && (breaks_off || ended_))) return Result::not_a_call;
      if (!breaks_off && !ended_) continue;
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
    item_ += was_in_string && static_cast<unsigned char>(c) < ' ' ? escaped({&c, 1}) : std::string(1, c);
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

// Counted among the types of a value that has no use for blanks around it, which a grammar lets a model write.
constexpr const char* kFixedForm = "fixed";

// The JSON types that a schema admits. Empty if it does not say.
void collect_types(const Json& schema, const Json& root, int depth, std::set<std::string>& types) {
  constexpr int kDeepest = 8;
  if (!schema.is_object() || depth > kDeepest) return;
  const auto member = [&](const char* key) -> const Json& {
    static const Json kAbsent;
    return schema.contains(key) ? schema[key] : kAbsent;
  };
  for (const Json& type : member("type")) {
    if (type.is_string()) types.insert(type == "integer" ? "number" : type.get<std::string>());
  }
  for (const char* key : {"enum", "const", "pattern", "format"}) {
    if (schema.contains(key)) types.insert(kFixedForm);
  }
  for (const Json& value : member("enum")) types.insert(value.type_name());
  if (schema.contains("const")) types.insert(schema["const"].type_name());
  for (const char* key : {"anyOf", "oneOf", "allOf"}) {
    for (const Json& option : member(key)) collect_types(option, root, depth + 1, types);
  }
  if (const Json& reference = member("$ref"); reference.is_string() && reference.get<std::string>().starts_with("#/")) {
    try {
      collect_types(root.at(Json::json_pointer(reference.get<std::string>().substr(1))), root, depth + 1, types);
    } catch (const Json::exception&) {
      // A reference that leads nowhere says nothing of the type.
    }
  }
}

// Values are raw text between tags, so their types come from the tool's schema. Strings are passed on as they come.
class XmlCall final : public CallReader {
 public:
  explicit XmlCall(std::span<const Tool> tools) : tools_(tools) {}

  Result read(std::string_view& text, ReplyPieces& out) override {
    while (true) {
      const size_t size = text.size();
      const Result result = state_ == State::value ? read_value(text, out) : read_tag(text, out);
      if (result != Result::more || text.size() == size) return result;
    }
  }

  void close(std::string_view rest, ReplyPieces& out) override {
    if (state_ == State::value) {
      add_to_value(rest.substr(0, find_marker(rest, kValueEnds, true).at), out);
      end_value(out);
    }
    add_piece(out, arguments, "}");
  }

  bool named() const override { return state_ != State::function; }

 private:
  enum class State : uint8_t { function, between, value };

  static constexpr std::string_view kParameterOpen = "<parameter=";
  static constexpr std::array<std::string_view, 2> kValueEnds = {"\n</parameter>", "</parameter>"};
  static constexpr std::string_view kFunctionClose = "</function>";

  Result read_tag(std::string_view& text, ReplyPieces& out) {
    const std::string_view tag = after_blanks(text);
    const std::string_view opening = named() ? kParameterOpen : kFunctionOpen;
    const size_t end = tag.substr(0, kLongestName).find_first_of(">\n");
    if (end == std::string_view::npos && tag.size() < kLongestName &&
        (may_start_with(tag, opening) || (named() && may_start_with(tag, kFunctionClose)))) {
      return Result::more;
    }
    if (!tag.starts_with(opening) || end == std::string_view::npos || end == opening.size() || tag[end] != '>') {
      if (!named()) return Result::not_a_call;
      text = tag.substr(tag.starts_with(kFunctionClose) ? kFunctionClose.size() : 0);
      close({}, out);
      return Result::done;
    }
    const std::string name(tag.substr(opening.size(), end - opening.size()));
    text = tag.substr(end + 1);
    named() ? begin_value(name, out) : begin_call(name, out);
    return Result::more;
  }

  void begin_call(const std::string& name, ReplyPieces& out) {
    if (const auto tool = std::ranges::find(tools_, name, &Tool::name); tool != tools_.end())
      schema_ = Json::parse(tool->parameters, nullptr, false);
    add_piece(out, call, name);
    add_piece(out, arguments, "{");
    state_ = State::between;
  }

  void begin_value(const std::string& key, ReplyPieces& out) {
    types_.clear();
    if (schema_.contains("properties") && schema_["properties"].contains(key))
      collect_types(schema_["properties"][key], schema_, 0, types_);
    add_piece(out, arguments,
              fmt::format("{}{}: {}", values_++ > 0 ? ", " : "", as_json_string(key), is_text() ? "\"" : ""));
    at_value_start_ = true;
    state_ = State::value;
  }

  // A closing tag counts only if another tag follows, so that a value may speak of this very syntax.
  Result read_value(std::string_view& text, ReplyPieces& out) {
    if (!text.empty() && std::exchange(at_value_start_, false) && text.front() == '\n') text.remove_prefix(1);
    const MarkerPlace end = find_marker(text, kValueEnds);
    add_to_value(text.substr(0, end.at), out);
    text.remove_prefix(end.at);
    if (!end.found()) return Result::more;
    const std::string_view next = after_blanks(text.substr(end.marker.size()));
    const MarkerPlace tag = find_marker(next, std::array{kParameterOpen, kFunctionClose, kCallClose});
    if (tag.at > 0) {
      add_to_value(end.marker, out);
      text.remove_prefix(end.marker.size());
    } else if (tag.found()) {
      end_value(out);
      text = next;
    }
    return Result::more;
  }

  bool is_text() const { return types_.size() == 1 && types_.contains("string"); }

  void add_to_value(std::string_view text, ReplyPieces& out) {
    if (is_text()) return add_piece(out, arguments, escaped(text));
    value_ += text;
  }

  void end_value(ReplyPieces& out) {
    add_piece(out, arguments, is_text() ? "\"" : typed(std::exchange(value_, {})));
    state_ = State::between;
  }

  std::string typed(const std::string& text) const {
    std::string_view bare = after_blanks(text);
    bare = bare.substr(0, bare.find_last_not_of(kBlanks) + 1);
    // Templates print earlier calls' values as Python does, and models follow them.
    bare = bare == "True" ? "true" : bare == "False" ? "false" : bare == "None" ? "null" : bare;
    const Json value = Json::parse(bare, nullptr, false);
    const bool fits = !value.is_discarded() && !value.is_string() &&
                      (!types_.contains("string") || types_.contains(value.type_name()));
    return fits ? std::string(bare) : as_json_string(types_.contains(kFixedForm) ? bare : text);
  }

  std::span<const Tool> tools_;
  State state_ = State::function;
  Json schema_;
  int values_ = 0;
  std::set<std::string> types_;  // of the open value, like the next two
  std::string value_;
  bool at_value_start_ = false;
};

}  // namespace

std::unique_ptr<CallReader> read_json_call(std::span<const Tool> tools, bool bare) {
  return std::make_unique<JsonCall>(tools, bare);
}

std::unique_ptr<CallReader> read_xml_call(std::span<const Tool> tools) { return std::make_unique<XmlCall>(tools); }

}  // namespace tidepool

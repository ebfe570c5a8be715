#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/json.h"
#include "text/reply/call_reader.h"
#include "text/reply/markers.h"

namespace tidepool {
namespace {

using Json = nlohmann::json;
using enum ReplyPiece::Kind;

// Counted among the types of a value that has no use for blanks around it, which a grammar lets a model write.
constexpr const char* kFixedForm = "fixed";

// The JSON types that a schema admits. Empty if it does not say.
std::set<std::string> types_of(const Json& first, const Json& root) {
  std::set<std::string> types;
  std::set<const Json*> seen;  // references may run in circles
  for (std::vector<const Json*> waiting = {&first}; !waiting.empty();) {
    const Json& schema = *waiting.back();
    waiting.pop_back();
    if (!schema.is_object() || !seen.insert(&schema).second) continue;
    for (const Json& type : member(schema, "type")) {
      if (type.is_string()) types.insert(type == "integer" ? "number" : type.get<std::string>());
    }
    for (const char* key : {"enum", "const", "pattern", "format"}) {
      if (schema.contains(key)) types.insert(kFixedForm);
    }
    for (const Json& value : member(schema, "enum")) types.insert(value.type_name());
    if (schema.contains("const")) types.insert(schema["const"].type_name());
    for (const char* key : {"anyOf", "oneOf", "allOf"}) {
      for (const Json& option : member(schema, key)) waiting.push_back(&option);
    }
    if (const std::string reference = string_member(schema, "$ref"); reference.starts_with("#/")) {
      try {
        waiting.push_back(&root.at(Json::json_pointer(reference.substr(1))));
      } catch (const Json::exception&) {
        // A reference that leads nowhere says nothing of the type.
      }
    }
  }
  return types;
}

// Values are raw text between tags, so their types come from the tool's schema. Strings are passed on as they come.
class TaggedCall : public CallReader {
 public:
  Result read(std::string_view& text, ReplyPieces& out) final {
    while (true) {
      const size_t size = text.size();
      const Result result = state_ == State::value ? read_value(text, out) : read_tag(text, out);
      if (result != Result::more || text.size() == size) return result;
    }
  }

  void close(std::string_view rest, ReplyPieces& out) final {
    if (state_ == State::value) {
      add_to_value(rest.substr(0, find_marker(rest, spelling_.value_ends, true).at), out);
      end_value(out);
    }
    add_piece(out, arguments, "}");
  }

  bool named() const final { return state_ != State::function; }

 protected:
  struct Spelling {
    std::vector<std::string_view> value_ends;
    std::vector<std::string_view> after_value;
    bool values_on_own_lines;
  };

  TaggedCall(std::span<const Tool> tools, Spelling spelling) : tools_(tools), spelling_(std::move(spelling)) {}

  // Reads the call's name, a key, or the end.
  virtual Result read_tag(std::string_view& text, ReplyPieces& out) = 0;

  void begin_call(std::string_view name, ReplyPieces& out) {
    if (const auto tool = std::ranges::find(tools_, name, &Tool::name); tool != tools_.end())
      schema_ = Json::parse(tool->parameters, nullptr, false);
    add_piece(out, call, name);
    add_piece(out, arguments, "{");
    state_ = State::between;
  }

  void begin_value(const std::string& key, ReplyPieces& out) {
    types_ = types_of(member(member(schema_, "properties"), key), schema_);
    add_piece(out, arguments,
              fmt::format("{}{}: {}", values_++ > 0 ? ", " : "", as_json_string(key), is_text() ? "\"" : ""));
    at_value_start_ = spelling_.values_on_own_lines;
    state_ = State::value;
  }

 private:
  enum class State : uint8_t { function, between, value };

  // A closing tag counts only if another tag follows, so that a value may speak of this very syntax.
  Result read_value(std::string_view& text, ReplyPieces& out) {
    if (!text.empty() && std::exchange(at_value_start_, false) && text.front() == '\n') text.remove_prefix(1);
    const MarkerPlace end = find_marker(text, spelling_.value_ends);
    add_to_value(text.substr(0, end.at), out);
    text.remove_prefix(end.at);
    if (!end.found()) return Result::more;
    const std::string_view next = after_blanks(text.substr(end.marker.size()));
    const MarkerPlace tag = find_marker(next, spelling_.after_value);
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
    if (is_text()) return add_piece(out, arguments, escaped_for_json(text));
    value_ += text;
  }

  void end_value(ReplyPieces& out) {
    add_piece(out, arguments, is_text() ? "\"" : typed(std::exchange(value_, {})));
    state_ = State::between;
  }

  std::string typed(const std::string& text) const {
    const std::string_view bare = plain_value(text);
    const Json value = Json::parse(bare, nullptr, false);
    const bool fits = !value.is_discarded() && !value.is_string() &&
                      (!types_.contains("string") || types_.contains(value.type_name()));
    return fits ? std::string(bare) : as_json_string(types_.contains(kFixedForm) ? without_blanks(text) : text);
  }

  std::span<const Tool> tools_;
  Spelling spelling_;
  State state_ = State::function;
  Json schema_;
  int values_ = 0;
  std::set<std::string> types_;  // of the open value, like the next two
  std::string value_;
  bool at_value_start_ = false;
};

class XmlCall final : public TaggedCall {
 public:
  explicit XmlCall(std::span<const Tool> tools)
      : TaggedCall(tools,
                   {{"\n</parameter>", "</parameter>"}, {kParameterOpen, kFunctionClose, kCallTags.close}, true}) {}

 private:
  static constexpr std::string_view kParameterOpen = "<parameter=";
  static constexpr std::string_view kFunctionClose = "</function>";

  Result read_tag(std::string_view& text, ReplyPieces& out) override {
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
};

class ArgTagsCall final : public TaggedCall {
 public:
  explicit ArgTagsCall(std::span<const Tool> tools)
      : TaggedCall(tools, {{"</arg_value>"}, {kKey.open, kCallTags.close}, false}) {}

 private:
  static constexpr Tags kKey{"<arg_key>", "</arg_key>"};
  static constexpr std::string_view kValueOpen = "<arg_value>";

  Result read_tag(std::string_view& text, ReplyPieces& out) override {
    const std::string_view tag = after_blanks(text);
    if (!named()) {
      const size_t size = name_size(tag);
      const size_t next = tag.find_first_not_of(" \t\r", size);
      if (next == std::string_view::npos) return Result::more;
      if (size == 0 || (tag[next] != '\n' && tag[next] != '<')) return Result::not_a_call;
      begin_call(tag.substr(0, size), out);
      text = tag.substr(size);
      return Result::more;
    }
    const size_t end = tag.substr(0, kLongestName).find(kKey.close);
    if (may_start_with(tag, kKey.open) && end == std::string_view::npos && tag.size() < kLongestName)
      return Result::more;
    if (tag.starts_with(kKey.open) && end != std::string_view::npos) {
      const std::string_view rest = after_blanks(tag.substr(end + kKey.close.size()));
      if (rest.starts_with(kValueOpen)) {
        begin_value(std::string(tag.substr(kKey.open.size(), end - kKey.open.size())), out);
        text = rest.substr(kValueOpen.size());
      }
      if (may_start_with(rest, kValueOpen)) return Result::more;
    }
    close({}, out);
    return Result::done;
  }
};

}  // namespace

std::unique_ptr<CallReader> read_xml_call(std::span<const Tool> tools) { return std::make_unique<XmlCall>(tools); }
std::unique_ptr<CallReader> read_arg_tags_call(std::span<const Tool> tools) {
  return std::make_unique<ArgTagsCall>(tools);
}

}  // namespace tidepool

#include "text/reply/call_reader.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "text/reply/markers.h"

namespace tidepool {

std::unique_ptr<CallReader> read_call(CallSyntax syntax, std::span<const Tool> tools) {
  if (syntax == CallSyntax::xml) return read_xml_call(tools);
  if (syntax == CallSyntax::arg_tags) return read_arg_tags_call(tools);
  return syntax == CallSyntax::gemma ? read_gemma_call() : read_json_call(syntax, tools);
}

size_t name_size(std::string_view text) {
  const auto in_name = [](unsigned char c) {
    return c >= 0x80 || std::isalnum(c) != 0 ||
           std::string_view("_-.:/").find(static_cast<char>(c)) != std::string_view::npos;
  };
  return std::ranges::find_if_not(text.substr(0, kLongestName), in_name) - text.begin();
}

std::string as_json_string(std::string_view text) { return dump(nlohmann::ordered_json(text)); }

std::string escaped_for_json(std::string_view text) {
  const std::string quoted = as_json_string(text);
  return quoted.substr(1, quoted.size() - 2);
}

std::string_view plain_value(std::string_view text) {
  text = without_blanks(text);
  return text == "True" ? "true" : text == "False" ? "false" : text == "None" ? "null" : text;
}

}  // namespace tidepool

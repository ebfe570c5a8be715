#include "text/reply/call_reader.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "text/reply/call_marks.h"

namespace tidepool {
namespace {

// GLM may drop the first <arg_key>, so that the key sticks to the name.
const Tool* take_name_before_key(Lookahead& ahead, const CallSetting& setting) {
  Lookahead end = ahead;
  const std::string_view both = end.take_until("<\n", kLongestName);
  if (!end.sees(kArgKeyTags.close)) return nullptr;
  const auto fits = [&](const Tool& tool) {
    return both.starts_with(tool.name) &&
           ValueSchema(tool.parameters).lists(without_blanks(both.substr(tool.name.size())));
  };
  if (std::ranges::count_if(setting.tools, fits) != 1) return nullptr;
  const Tool& tool = *std::ranges::find_if(setting.tools, fits);
  ahead.take(tool.name);
  return &tool;
}

// The forms that begin with the name itself.
std::unique_ptr<CallReader> begin_named_call(Lookahead& ahead, const CallSetting& setting) {
  const bool announced = ahead.take(kGemmaCall);
  if (setting.syntax == CallSyntax::xml && !ahead.take("function=")) ahead.take("<");
  const std::string_view name = take_name(ahead);
  const bool offered = setting.find(name) != nullptr;
  if (name.empty() || (!offered && (!setting.wrapped || name.ends_with(':')))) return nullptr;
  if (ahead.take("[CALL_ID]")) take_name(ahead);
  if (ahead.take("[ARGS]")) return read_json_call(setting, name);
  if (setting.syntax == CallSyntax::xml && offered && setting.wrapped) ahead.take(">");

  Lookahead next = ahead;
  next.skip_blanks();
  if (next.sees_one_of("{("))
    return announced || (offered && setting.wrapped) ? read_json_call(setting, name) : nullptr;
  if (next.sees(kParameterTags.open)) return offered ? read_xml_call(setting, name) : nullptr;
  const bool bare_name = setting.syntax == CallSyntax::arg_tags || announced;
  if (next.sees(kArgKeyTags.open) || (next.sees_any(kCallClosings) && (offered || bare_name)) ||
      (setting.syntax == CallSyntax::arg_tags && setting.wrapped && ahead.sees_one_of("\n<"))) {
    return read_arg_tags_call(setting, name);
  }
  return nullptr;
}

}  // namespace

const Tool* CallSetting::find(std::string_view name) const {
  const std::string flat = replace_all(name, ".", "__");
  for (const std::string_view each : {name, std::string_view(flat), name.substr(name.find_last_of(".:") + 1)}) {
    if (const auto tool = std::ranges::find(tools, each, &Tool::name); tool != tools.end()) return &*tool;
  }
  return nullptr;
}

void CallReader::set_name(std::string_view name) {
  const Tool* tool = setting_.find(name);
  name_ = tool != nullptr ? tool->name : name;
  if (tool != nullptr && writer_.json().empty()) writer_ = ValueWriter(ValueSchema(tool->parameters));
}

std::unique_ptr<CallReader> begin_call(Lookahead& ahead, const CallSetting& setting) {
  if (ahead.sees("{")) return read_json_call(setting);
  if (const std::optional<std::string_view> name = take_function_tag(ahead)) {
    if (!setting.wrapped && setting.find(*name) == nullptr) return nullptr;
    Lookahead next = ahead;
    next.skip_blanks();
    return next.sees("{") ? read_json_call(setting, *name) : read_xml_call(setting, *name);
  }
  if (setting.syntax == CallSyntax::arg_tags && setting.wrapped) {
    if (const Tool* tool = take_name_before_key(ahead, setting)) return read_arg_tags_call(setting, tool->name);
  }
  return begin_named_call(ahead, setting);
}

size_t name_size(std::string_view text) {
  return std::ranges::find_if_not(text.substr(0, kLongestName), in_name) - text.begin();
}

std::string as_json_string(std::string_view text) { return dump(nlohmann::ordered_json(text)); }

std::string escaped_for_json(std::string_view text) {
  const std::string quoted = as_json_string(text);
  return quoted.substr(1, quoted.size() - 2);
}

}  // namespace tidepool

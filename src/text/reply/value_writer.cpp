#include "text/reply/value_writer.h"

#include <algorithm>

#include "base/json.h"
#include "text/reply/call_reader.h"

namespace tidepool {

void ValueWriter::open(Container container) {
  const bool object = container == Container::object;
  begin_value();
  if (!object && in_list()) levels_.back().holds_list = true;
  json_ += object ? '{' : '[';
  levels_.push_back({.object = object, .schema = next(), .next = object ? ValueSchema() : next().item()});
  faulty_ |= levels_.size() > kDeepestJson;
}

void ValueWriter::close() {
  json_ += levels_.back().object ? '}' : ']';
  levels_.pop_back();
  end_value();
}

void ValueWriter::key(const std::string& key) {
  Level& level = levels_.back();
  const auto lists_it = [&](const Level& each) { return each.schema.lists(key); };
  has_stray_key_ |= !lists_it(level) && (level.schema.lists_keys() || std::ranges::any_of(levels_, lists_it));
  json_.append(level.items++ > 0 ? ", " : "").append(as_json_string(key)).append(": ");
  level.key = key;
  level.value_start = json_.size();
  level.next = level.schema.property(key);
}

void ValueWriter::value(std::string_view json) {
  begin_value();
  json_ += json;
  end_value();
}

void ValueWriter::begin_string() {
  begin_value();
  json_ += '"';
}

void ValueWriter::add_text(std::string_view text) {
  const auto special = [](unsigned char c) { return c < ' ' || c == '"' || c == '\\'; };
  std::ranges::any_of(text, special) ? json_ += escaped_for_json(text) : json_ += text;
}

void ValueWriter::end_string() {
  json_ += '"';
  end_value();
}

bool ValueWriter::is_due(const std::string& key) const {
  const Level& level = levels_.back();
  return level.schema.lists(key) && key != level.key && !level.values.contains(key);
}

bool ValueWriter::has_required() const {
  const Level& level = levels_.back();
  return std::ranges::all_of(level.schema.required(),
                             [&](const std::string& key) { return level.values.contains(key); });
}

void ValueWriter::begin_value() {
  if (in_list() && levels_.back().items++ > 0) json_ += ", ";
}

void ValueWriter::end_value() {
  if (levels_.empty() || in_list()) return;
  Level& level = levels_.back();
  const auto [start, size] =
      level.values.try_emplace(level.key, level.value_start, json_.size() - level.value_start).first->second;
  const std::string_view json = json_;
  faulty_ |= start != level.value_start && json.substr(start, size) != json.substr(level.value_start);
}

}  // namespace tidepool

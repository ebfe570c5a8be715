#include "server/field.h"

#include <charconv>
#include <cmath>

#include "base/json_parser.h"
#include "base/printable.h"
#include "service/refusal.h"
#include "text/unicode.h"

namespace tidepool::server {
namespace {

using service::Refusal;

constexpr JsonLimits kBodyLimits{.keys = kMostOrderedKeys, .containers = kMostContainers, .scalars = 1 << 21};

[[noreturn]] void refuse_body(const std::string& complaint) { throw Refusal::because("the body " + complaint, ""); }

// Of an escape such as \ud83d at this place, or 0.
unsigned escaped_unit(std::string_view text, size_t at) {
  unsigned unit = 0;
  if (at + 6 <= text.size() && text.substr(at, 2) == "\\u")
    std::from_chars(&text[at + 2], text.data() + at + 6, unit, 16);
  return unit;
}

// JavaScript clients cut strings between the halves of an emoji, and then send that half with every turn, so it becomes
// U+FFFD.
void replace_lone_surrogates(std::string& body) {
  for (size_t at = 0; (at = body.find('\\', at)) != std::string::npos;) {
    const unsigned unit = escaped_unit(body, at);
    const bool pair = unit >> 10 == 0x36 && escaped_unit(body, at + 6) >> 10 == 0x37;
    if (unit >> 11 == 0x1b && !pair) body.replace(at + 2, 4, "fffd");
    at += pair ? 12 : 2;
  }
}

}  // namespace

Json parse_body(std::string body) {
  replace_lone_surrogates(body);
  try {
    Json value = parse_json<Json>(body, kBodyLimits);
    if (!value.is_object()) refuse_body("must be a JSON object");
    return value;
  } catch (const JsonError& error) {
    refuse_body(is_utf8(body) ? error.what() : "is not valid UTF-8");
  }
}

Json parse_arguments(const std::string& text) {
  try {
    return parse_body(text);
  } catch (const Refusal&) {
    return Json::object();
  }
}

Field Field::operator[](std::string_view key) const {
  if (present() && !is_object()) refuse("must be an object");
  const std::string name(key);
  const Json* member = present() && value_->contains(name) ? &(*value_)[name] : nullptr;
  return {member, (path_.empty() ? "" : path_ + ".") + printable(key, 64)};
}

const std::string& Field::text() const {
  if (!required().is_text()) refuse("must be a string");
  return value_->get_ref<const std::string&>();
}

const Field& Field::required() const {
  if (!present()) refuse("is required");
  return *this;
}

std::optional<bool> Field::flag() const {
  if (!present()) return {};
  if (!value_->is_boolean()) refuse("must be true or false");
  return value_->get<bool>();
}

std::optional<int> Field::integer(int low, int high) const {
  if (!present()) return {};
  const double value = value_->is_number() ? value_->get<double>() : NAN;
  // With no upper bound to speak of, any larger number means the same.
  if (value != std::floor(value) || value < low || (value > high && high != INT32_MAX))
    refuse(fmt::format("must be a whole number from {}{}", low, high == INT32_MAX ? "" : fmt::format(" to {}", high)));
  return static_cast<int>(std::min<double>(value, high));
}

std::optional<uint64_t> Field::bits() const {
  if (!present()) return {};
  if (!value_->is_number_integer()) refuse("must be a whole number");
  return value_->get<uint64_t>();
}

std::optional<float> Field::number(float low, float high) const {
  if (!present()) return {};
  if (!value_->is_number() || value_->get<float>() < low || value_->get<float>() > high)
    refuse(fmt::format("must be a number from {} to {}", low, high));
  return value_->get<float>();
}

std::optional<std::string> Field::object_text() const {
  if (!present()) return {};
  if (!is_object()) refuse("must be an object");
  return dump(*value_);
}

std::vector<Field> Field::items(size_t most) const {
  if (present() && !is_list()) refuse("must be a list");
  if (present() && value_->size() > most) refuse(fmt::format("may have at most {} items", most));
  std::vector<Field> result;
  for (size_t i = 0; present() && i < value_->size(); ++i) result.push_back(item(i));
  return result;
}

std::vector<int> Field::integers(int low, int high) const {
  if (!required().is_list()) refuse("must be a list");
  std::vector<int> result(value_->size());
  for (size_t i = 0; i < result.size(); ++i) result[i] = *item(i).required().integer(low, high);
  return result;
}

Field Field::item(size_t index) const { return {&(*value_)[index], fmt::format("{}[{}]", path_, index)}; }

std::vector<std::string> Field::keys() const {
  if (!present()) return {};
  if (!is_object()) refuse("must be an object");
  std::vector<std::string> result;
  for (const auto& [key, value] : value_->get_ref<const Json::object_t&>()) result.push_back(key);
  return result;
}

void Field::refuse(std::string_view complaint, std::string_view quoted) const {
  throw Refusal::because(fmt::format("{} {}", path_, complaint), path_, printable(quoted));
}

}  // namespace tidepool::server

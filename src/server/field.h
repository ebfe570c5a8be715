#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace tidepool::server {

using Json = nlohmann::ordered_json;

inline constexpr int kMostContainers = 1 << 18;  // objects and lists in a body

// A request's body, which must be an object of modest depth and breadth. Throws Refusal.
Json parse_body(std::string body);

// What a model wrote as the arguments of a call. An empty object if that was cut short or is not one.
Json parse_arguments(const std::string& text);

// A place in a body. Reading it as the wrong type throws a Refusal that names it. Null counts as absent.
class Field {
 public:
  explicit Field(const Json& body) : value_(&body) {}

  Field operator[](std::string_view key) const;
  // This one if it is present, and otherwise the other.
  Field operator|(const Field& other) const { return present() ? *this : other; }
  bool operator==(std::string_view text) const { return is_text() && value_->get_ref<const std::string&>() == text; }

  bool present() const { return value_ != nullptr && !value_->is_null(); }
  bool is_text() const { return present() && value_->is_string(); }
  bool is_flag() const { return present() && value_->is_boolean(); }
  bool is_list() const { return present() && value_->is_array(); }
  bool is_object() const { return present() && value_->is_object(); }

  // These are required.
  const std::string& text() const;
  const Field& required() const;
  const Json& json() const { return *required().value_; }
  std::vector<int> integers(int low, int high) const;  // a list, which may be far longer than items() takes

  // These may be absent.
  std::string text_or(std::string_view fallback) const { return present() ? text() : std::string(fallback); }
  std::optional<bool> flag() const;
  std::optional<int> integer(int low, int high) const;
  std::optional<uint64_t> bits() const;  // any whole number
  std::optional<float> number(float low, float high) const;
  std::optional<std::string> object_text() const;
  std::vector<Field> items(size_t most = kMostContainers) const;
  std::vector<std::string> keys() const;

  // As "messages[0].role must be ...". The complaint is logged, so any of the client's text belongs in `quoted`.
  [[noreturn]] void refuse(std::string_view complaint, std::string_view quoted = {}) const;

 private:
  Field(const Json* value, std::string path) : value_(value), path_(std::move(path)) {}

  Field item(size_t index) const;

  const Json* value_;
  std::string path_;
};

}  // namespace tidepool::server

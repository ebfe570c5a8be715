#pragma once

#include <climits>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/json.h"

// Parsing JSON from outside at a bounded cost. `Json` is nlohmann::json or nlohmann::ordered_json.
namespace tidepool {

struct JsonLimits {
  int depth = kDeepestJson;
  int keys = INT_MAX;        // of one object
  int containers = INT_MAX;  // objects and lists, in all
  int scalars = INT_MAX;     // all other values
};

// what() completes a sentence about the text, such as "is nested more than 64 deep", and quotes none of it.
class JsonError : public Error {
 public:
  enum class Cause : uint8_t { syntax, limit };

  JsonError(Cause why, const std::string& complaint, std::string more = {})
      : Error(complaint), cause(why), detail(std::move(more)) {}

  Cause cause;
  std::string detail;  // of a syntax error: the line and column, and what stands there
};

// Stops at the first limit that the text passes. Throws JsonError.
template <typename Json>
Json parse_json(std::string_view text, const JsonLimits& limits = {});

template <typename Json>
std::optional<Json> try_parse_json(std::string_view text, const JsonLimits& limits = {}) {
  try {
    return std::optional<Json>(std::in_place, parse_json<Json>(text, limits));
  } catch (const JsonError&) {
    return std::nullopt;
  }
}

}  // namespace tidepool

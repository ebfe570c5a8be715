#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "base/error.h"

namespace tidepool::service {

// A query that is not run. Each protocol words it in its own way.
class Refusal : public Error {
 public:
  enum class Kind : uint8_t {
    invalid,
    prompt_too_long,
    queue_full,
    stopping,
    failed,
    upstream_failed,
    upstream_silent
  };

  Refusal(Kind refused_as, const std::string& message, std::string field_at_fault = {})
      : Error(message), kind(refused_as), field(std::move(field_at_fault)) {}

  // An invalid query. Only `detail` may quote it.
  static Refusal because(const std::string& reason, std::string field, const std::string& detail = {}) {
    Refusal refusal(Kind::invalid, detail.empty() ? reason : reason + ": " + detail, std::move(field));
    refusal.reason = reason;
    return refusal;
  }

  Kind kind;
  std::string reason;     // for the log, so none of the client's text. If it is empty, the kind must do.
  std::string field;      // may be empty
  int prompt_tokens = 0;  // with prompt_too_long, like the next
  int context_length = 0;
};

}  // namespace tidepool::service

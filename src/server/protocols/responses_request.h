#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "server/field.h"
#include "service/query.h"

namespace tidepool::server {

// The model sees every tool as a function with a flat name. A call goes back in the form in which its tool came.
struct ToolOrigin {
  enum class Kind : uint8_t {
    function,
    custom,  // takes free text
    search   // loads deferred tools
  };

  std::string space;
  std::string name;
  Kind kind = Kind::function;
};

using ToolOrigins = std::map<std::string, ToolOrigin>;  // by the names that the model may write

// The conversation in a body of OpenAI's /v1/responses.
service::Chat read_responses_chat(const Field& body, ToolOrigins& origins);

}  // namespace tidepool::server

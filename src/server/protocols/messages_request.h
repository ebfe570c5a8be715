#pragma once

#include "server/field.h"
#include "service/query.h"

namespace tidepool::server {

// The conversation in a body of Anthropic's /v1/messages.
service::Chat read_anthropic_chat(const Field& body);

}  // namespace tidepool::server

#pragma once

#include "engine/service/query.h"
#include "server/field.h"

namespace tidepool::server {

// The conversation in a body of Anthropic's /v1/messages.
service::Chat read_anthropic_chat(const Field& body);

}  // namespace tidepool::server

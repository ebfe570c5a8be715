#pragma once

#include <string>

#include "engine/sampling.h"
#include "server/field.h"
#include "service/query.h"

namespace tidepool::server {

// The body that asks an OpenAI-style server for a streamed answer to this query. It holds only what the query sets,
// since some servers refuse the fields that they do not know.
Json upstream_request(const service::Query& query, const Sampling& sampling, const std::string& model);

}  // namespace tidepool::server

#pragma once

#include <string>
#include <string_view>

#include "server/exchange.h"
#include "service/refusal.h"

// Errors as JSON, in the words of each protocol.
namespace tidepool::server {

int status_of(const service::Refusal& refusal);
// Why a request was refused, without any of its text.
std::string reason_for_log(const service::Refusal& refusal);
std::string error_body(Dialect dialect, int status, std::string_view message);
std::string refusal_body(Dialect dialect, const service::Refusal& refusal);

}  // namespace tidepool::server

#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "service/service.h"

// What a service says of itself, for programs.
namespace tidepool::service {

nlohmann::ordered_json memory_json(const MemoryUse& memory);
// The plan and the defaults, which never change.
nlohmann::ordered_json props_json(Service& service);
// The requests under way, and the counters.
nlohmann::ordered_json stats_json(const EngineStatus& status);
// The counters and the memory plan, in Prometheus's text format.
std::string metrics_text(Service& service);

}  // namespace tidepool::service

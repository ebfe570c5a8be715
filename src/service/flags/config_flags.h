#pragma once

#include <span>
#include <string>

#include "service/config.h"
#include "service/flags/flag_table.h"

// The flags of a Config, in the groups that commands choose from.
namespace tidepool::service {

void add_device_flags(FlagTable& table, Settings& settings);
void add_settings_flags(FlagTable& table, Settings& settings);
void add_sampling_flags(FlagTable& table, Options& options);
// Those two, and all else that a model takes when it serves many requests.
void add_serving_flags(FlagTable& table, Config& config);
void add_quiet_flag(FlagTable& table, Config& config);

// Parts of add_settings_flags.
void add_kv_flags(FlagTable& table, Settings& settings);
void add_prefill_flags(FlagTable& table, Settings& settings);
void add_draft_flags(FlagTable& table, DraftSettings& draft);

// For a program that embeds the service: the serving flags and --quiet.
void add_library_flags(FlagTable& table, Config& config);
// The config of such a program. This also sets the log's threshold. Throws Error.
Config configure_library(std::string model, std::span<const GivenFlag> flags);

}  // namespace tidepool::service

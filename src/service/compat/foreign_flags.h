#pragma once

#include <span>
#include <string>
#include <vector>

#include "service/config.h"
#include "service/flags/flag_table.h"

// Flags and variables that were written for dflash_server, kvboost-server or llama-server. C++ and Python
// programs may give them too. All of it throws
// Error for hardware that is not supported.
namespace tidepool::compat {

struct Translation {
  std::vector<service::GivenFlag> flags;  // a word that is no flag, or is not known, stands here without a value
  std::vector<std::string> notes;         // one for each flag that has no effect here, with the reason
};

// `words` follow the command, and `environment` has entries NAME=VALUE. `own` tells which of our flags take a value.
Translation for_command(std::span<const std::string> words, std::span<const std::string> environment,
                        const service::FlagTable& own);

// A library takes every flag of `serve`, and logs those that have no effect.
service::Config library_config(std::string model, std::span<const service::GivenFlag> flags);
service::Config library_config(std::string model, std::span<const std::string> words);

}  // namespace tidepool::compat

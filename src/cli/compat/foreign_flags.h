#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

// Command lines and variables that were written for dflash_server, kvboost-server or llama-server.
namespace tidepool::cli {

struct Translation {
  std::vector<std::string> words;
  std::vector<std::string> notes;  // one for each setting that has no effect here, with the reason
};

// `words` follow the command, and `environment` has entries NAME=VALUE. `takes_value` knows our own flags, so that a
// value is never read as a flag. Throws Error for hardware that is not supported.
Translation translate_foreign(std::span<const std::string> words, std::span<const std::string> environment,
                              const std::function<bool(const std::string&)>& takes_value);

}  // namespace tidepool::cli

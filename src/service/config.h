#pragma once

#include <string>
#include <vector>

#include "plan/settings.h"
#include "service/options.h"

namespace tidepool::service {

// Requests that run at once in a server or a library, unless --parallel is given.
inline constexpr int kServedAtOnce = 4;

// All that a user can say about a model before it loads.
struct Config {
  std::string model;  // a GGUF file, a Hugging Face folder or a hub name
  Settings settings;
  Options options;
  std::vector<std::string> warm;  // texts to prefill at the start, or files after an @
  bool quiet = false;             // no progress bar, and only warnings in the log
};

}  // namespace tidepool::service

#pragma once

#include "base/progress.h"
#include "service/config.h"

namespace tidepool::service {

// A bar on standard error if that is a terminal, and otherwise a line now and then. Empty if the config is quiet.
Progress progress_for(const Config& config);

}  // namespace tidepool::service

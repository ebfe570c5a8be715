#pragma once

#include "engine/service/service.h"

namespace tidepool::cli {

// The flags of `serve`.
struct Serving {
  service::Options service;
};

}  // namespace tidepool::cli

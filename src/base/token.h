#pragma once

#include <cstdint>

namespace tidepool {

using Token = int32_t;

}  // namespace tidepool

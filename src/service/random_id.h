#pragma once

#include <string>
#include <string_view>

namespace tidepool::service {

// A random id such as call_Xb3..., for calls and replies.
std::string make_id(std::string_view prefix);

}  // namespace tidepool::service

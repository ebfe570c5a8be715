#pragma once

#include <string_view>

namespace tidepool::schema {

// A pattern for the strings of a `format`. Empty if the format is not known.
std::string_view format_pattern(std::string_view format);

}  // namespace tidepool::schema

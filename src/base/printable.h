#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

// Text from outside, made fit for a one-line message.
namespace tidepool {

// Escapes all but printable ASCII, and cuts after `limit` bytes.
std::string printable(std::string_view text, size_t limit = 120);

// Escapes only control characters, so that users recognise their own paths.
std::string printable_path(const std::filesystem::path& path);

}  // namespace tidepool

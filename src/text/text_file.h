#pragma once

#include <string>
#include <string_view>

namespace tidepool {

// The file as UTF-8 with LF line ends. "-" is standard input.
std::string read_text_file(const std::string& path);

// Reads UTF-8, UTF-16, UTF-32 with a byte-order mark, or Windows-1252. Binary data is refused under `name`.
std::string decode_text(std::string_view bytes, std::string_view name);

}  // namespace tidepool

#pragma once

#include <string>
#include <string_view>

namespace tidepool {

// The file as UTF-8 with LF line ends. "-" is standard input.
std::string read_text_file(const std::string& path);

// The same for a file's bytes, of at most 256 MiB. What is not UTF-8 is read in the encoding that ICU finds. Errors and
// warnings call the file `name`.
std::string decode_text(std::string_view bytes, std::string_view name);

}  // namespace tidepool

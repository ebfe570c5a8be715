#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "base/json.h"
#include "base/mapped_file.h"

// Reading a model's files, with advice where one is not what it should be.
namespace tidepool {

// Maps one of a model's files, and refuses what a failed download leaves in its place.
MappedFile map_model_file(const std::filesystem::path& path);

// Without a byte-order mark, and with LF line ends.
std::string read_utf8_file(const std::filesystem::path& path);

// Nesting is bounded. An error names `source` and ends with `remedy`.
nlohmann::json parse_json_object(std::string_view text, std::string_view source, std::string_view remedy);
nlohmann::json read_json_file(const std::filesystem::path& path);

}  // namespace tidepool

#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "base/mapped_file.h"

// The small files that describe a model.
namespace tidepool {

// Maps one of a model's files, and refuses what a failed download leaves in its place.
MappedFile map_model_file(const std::filesystem::path& path);

// Without a byte-order mark, and with LF line ends.
std::string read_utf8_file(const std::filesystem::path& path);

// Nesting is bounded, since copying or printing a value recurses. An error names `source` and ends with `remedy`.
nlohmann::json parse_json_object(std::string_view text, std::string_view source, std::string_view remedy);
nlohmann::json read_json_file(const std::filesystem::path& path);

// Null if `value` is no object or lacks the key.
const nlohmann::json& member(const nlohmann::json& value, std::string_view key);

// Empty if the member is not a string.
std::string string_member(const nlohmann::json& value, std::string_view key);

// On one line, with U+FFFD for bytes that are not UTF-8.
std::string dump(const nlohmann::ordered_json& value);

}  // namespace tidepool

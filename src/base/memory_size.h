#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace tidepool {

// "24G", "1.5 GiB", "512m". Units are powers of 1024; a bare number is bytes.
std::optional<size_t> parse_memory_size(std::string_view text);

// "136 MiB", "15.4 GiB"
std::string format_memory_size(size_t bytes);

// What this process could take without swapping, within the limits of its control groups.
size_t available_host_memory(const std::filesystem::path& system = "/");

}  // namespace tidepool

#pragma once

#include <filesystem>
#include <vector>

namespace tidepool {

// The folders of this process's control group (version 2) and of those above it. A limit in any of them binds.
// `system` stands for the root of the file system.
std::vector<std::filesystem::path> control_groups(const std::filesystem::path& system = "/");

}  // namespace tidepool

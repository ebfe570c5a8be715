#include "base/control_group.h"

#include <fstream>
#include <string>

namespace tidepool {

std::vector<std::filesystem::path> control_groups(const std::filesystem::path& system) {
  std::vector<std::filesystem::path> folders = {system / "sys/fs/cgroup"};
  std::ifstream memberships(system / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    if (!line.starts_with("0::/")) continue;
    for (const auto& name : std::filesystem::path(line.substr(4))) folders.push_back(folders.back() / name);
  }
  return folders;
}

}  // namespace tidepool

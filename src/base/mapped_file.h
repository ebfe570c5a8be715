#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

namespace tidepool {

// A whole regular file, mapped read-only. Copies share the mapping.
//
// Whoever writes to the file changes these bytes. Those that are cut off or cannot be read become zeros, where the
// process would have died of SIGBUS. So call check_unchanged() between reading them and trusting the result.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);

  std::string_view bytes() const;
  // Throws Error. Renaming or deleting the file, or putting another in its place, changes nothing here.
  void check_unchanged() const;

 private:
  class Mapping;

  std::shared_ptr<const Mapping> mapping_;
};

}  // namespace tidepool

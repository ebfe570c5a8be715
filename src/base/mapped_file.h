#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string_view>

namespace tidepool {

// A whole regular file, mapped read-only. Copies share the mapping.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);

  std::string_view bytes() const { return {data_.get(), size_}; }

 private:
  std::shared_ptr<char> data_;
  size_t size_ = 0;
};

}  // namespace tidepool

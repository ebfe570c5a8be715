#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "base/descriptor.h"

struct evp_md_ctx_st;

namespace tidepool {

// A file as the hub describes it.
struct RemoteFile {
  std::string name;
  std::string hash;  // in hexadecimal: the SHA-256 of a large file, or the Git object id of a small one
  uint64_t size = 0;
};

// DESTINATION.incomplete, which outlives an interruption and takes its final name only when whole and checked.
// The caller holds the file's lock.
class PartialFile {
 public:
  PartialFile(RemoteFile file, const std::filesystem::path& destination);

  static std::filesystem::path path_for(const std::filesystem::path& destination);

  // The bytes that are written and hashed.
  uint64_t size() const { return size_; }

  // Hashes the next piece of what an earlier run left. Call it until it returns false, before appending.
  bool adopt_piece();

  void append(std::string_view bytes);
  void restart();

  // Renames the file if its size and hash are right, and otherwise deletes it.
  bool finish();

 private:
  void reset_digest();
  [[noreturn]] void fail_to_write() const;

  RemoteFile file_;
  std::filesystem::path destination_;
  Descriptor descriptor_;
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> digest_;
  uint64_t size_ = 0;
};

}  // namespace tidepool

#include "format/hub/partial_file.h"

#include <fcntl.h>
#include <openssl/evp.h>

#include <fmt/format.h>
#include <array>
#include <vector>

#include "base/error.h"
#include "base/printable.h"

namespace tidepool {

namespace fs = std::filesystem;

PartialFile::PartialFile(RemoteFile file, const fs::path& destination)
    : file_(std::move(file)),
      destination_(destination),
      descriptor_(open(path_for(destination).c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666)),
      digest_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  if (!descriptor_.is_open()) fail_to_write();
  reset_digest();
  const uint64_t present = fs::file_size(path_for(destination));
  const uint64_t room = fs::space(destination.parent_path()).available;
  if (file_.size > present + room)
    fail("{} needs {} MiB but {} has room for {} MiB; free some, or set HF_HOME to another disk", printable(file_.name),
         file_.size >> 20, printable_path(destination.parent_path()), (present + room) >> 20);
  if (present > file_.size) restart();
}

fs::path PartialFile::path_for(const fs::path& destination) { return destination.string() + ".incomplete"; }

bool PartialFile::adopt_piece() {
  std::vector<char> piece(size_t{1} << 20);
  const ssize_t count = pread(descriptor_.get(), piece.data(), piece.size(), static_cast<off_t>(size_));
  if (count < 0) restart();
  if (count <= 0) return false;
  EVP_DigestUpdate(digest_.get(), piece.data(), count);
  size_ += count;
  return true;
}

void PartialFile::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(descriptor_.get(), bytes.data(), bytes.size());
    if (count < 0) fail_to_write();
    EVP_DigestUpdate(digest_.get(), bytes.data(), count);
    size_ += count;
    bytes.remove_prefix(count);
  }
}

void PartialFile::restart() {
  if (ftruncate(descriptor_.get(), 0) != 0) fail_to_write();
  size_ = 0;
  reset_digest();
}

bool PartialFile::finish() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> bytes{};
  unsigned int length = 0;
  EVP_DigestFinal_ex(digest_.get(), bytes.data(), &length);
  const std::string hash = fmt::format("{:02x}", fmt::join(bytes.begin(), bytes.begin() + length, ""));
  if (size_ != file_.size || hash != file_.hash) {
    fs::remove(path_for(destination_));
    return false;
  }
  if (fsync(descriptor_.get()) != 0) fail_to_write();
  fs::rename(path_for(destination_), destination_);
  return true;
}

void PartialFile::reset_digest() {
  const bool git_object = file_.hash.size() == 40;
  TIDEPOOL_ASSERT(EVP_DigestInit_ex(digest_.get(), git_object ? EVP_sha1() : EVP_sha256(), nullptr) == 1);
  const std::string prefix = fmt::format("blob {}", file_.size);
  if (git_object) EVP_DigestUpdate(digest_.get(), prefix.c_str(), prefix.size() + 1);
}

void PartialFile::fail_to_write() const {
  const std::string cause = errno_text();
  fail("cannot write to {}: {}; set HF_HOME to a folder that is writable and has room",
       printable_path(destination_.parent_path()), cause);
}

}  // namespace tidepool

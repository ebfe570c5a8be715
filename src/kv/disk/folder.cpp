#include "kv/disk/folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <array>
#include <charconv>
#include <cstdlib>
#include <memory>
#include <string_view>

#include "base/descriptor.h"

namespace tidepool::disk {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRootName = "tidepool-kv";
constexpr std::string_view kUnfinished = "unfinished-XXXXXX";  // as mkostemp takes it
constexpr size_t kFewNames = 256;
constexpr size_t kParentDigits = 2 * sizeof(ShortName);
constexpr size_t kNameDigits = 2 * sizeof(Digest);

// Reads loosely, and then requires the result to be spelled the same.
std::optional<Entry> parse_name(std::string_view text) {
  constexpr size_t kNameAt = kParentDigits + 1;
  constexpr size_t kEndAt = kNameAt + kNameDigits + 1;
  if (text.size() <= kEndAt) return {};
  const char* const first = text.data();
  Entry entry;
  std::from_chars(first, first + kParentDigits, entry.parent, 16);
  for (size_t i = 0; i < entry.name.size(); ++i)
    std::from_chars(first + kNameAt + 2 * i, first + kNameAt + 2 * i + 2, entry.name[i], 16);
  std::from_chars(first + kEndAt, first + text.size(), entry.end);
  entry.part = text.ends_with(".chunk") ? DiskKey::Part::chunk : DiskKey::Part::state;
  if (entry.end < 0 || file_name(entry.parent, entry.name, entry.end, entry.part) != text) return {};
  return entry;
}

// At most so many. None if the folder cannot be read, or is a link.
std::vector<std::string> names_in(const fs::path& folder, size_t most = SIZE_MAX) {
  std::vector<std::string> names;
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (descriptor < 0) return names;
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(fdopendir(descriptor), closedir);
  if (!listing) close(descriptor);
  while (const dirent* item = listing && names.size() < most ? readdir(listing.get()) : nullptr)
    names.emplace_back(item->d_name);
  return names;
}

bool make_private_folder(const fs::path& path) {
  const auto made = [&] { return mkdir(path.c_str(), S_IRWXU) == 0 || errno == EEXIST; };
  return made() || (errno == ENOENT && path.has_parent_path() && make_private_folder(path.parent_path()) && made());
}

}  // namespace

std::optional<Entry> find_entry(const fs::path& path) {
  std::optional<Entry> entry = parse_name(path.filename().native());
  struct stat status {};
  if (!entry || lstat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return {};
  entry->path = path;
  entry->bytes = status.st_size;
  entry->used = Time(std::chrono::seconds(status.st_mtim.tv_sec) + std::chrono::nanoseconds(status.st_mtim.tv_nsec));
  return entry;
}

Folder::Folder(const fs::path& given) {
  // A program that embeds us may change its working folder.
  std::error_code error;
  const fs::path absolute = fs::absolute(given / kRootName, error);
  root_ = error ? given / kRootName : absolute;
}

fs::path Folder::bucket_of(const Digest& parent) const { return root_ / fmt::format("{:02x}", parent[0]); }

fs::path Folder::path_of(const DiskKey& key) const { return bucket_of(key.parent) / file_name(key); }

std::vector<fs::path> Folder::buckets() const {
  std::vector<fs::path> paths;
  for (const std::string& name : names_in(root_)) {
    if (name.size() == 2 && name.find_first_not_of("0123456789abcdef") == std::string::npos)
      paths.push_back(root_ / name);
  }
  return paths;
}

bool Folder::claim() const {
  struct stat status {};
  if (!make_private_folder(root_) || lstat(root_.c_str(), &status) != 0) return false;
  if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid()) {
    errno = S_ISDIR(status.st_mode) ? EACCES : ENOTDIR;
    return false;
  }
  return (status.st_mode & (S_IRWXG | S_IRWXO)) == 0 || chmod(root_.c_str(), status.st_mode & S_IRWXU) == 0;
}

bool Folder::belongs_to_another_user() const {
  struct stat status {};
  return lstat(root_.c_str(), &status) == 0 && status.st_uid != geteuid();
}

std::optional<std::vector<DiskKey>> Folder::children(const Digest& parent) const {
  const std::vector<std::string> names = names_in(bucket_of(parent), kFewNames + 1);
  if (names.size() > kFewNames) return {};
  const std::string beginning = fmt::format("{:016x}", shorten(parent));
  std::vector<DiskKey> keys;
  for (const std::string& name : names) {
    if (const std::optional<Entry> entry = name.starts_with(beginning) ? parse_name(name) : std::nullopt)
      keys.push_back({parent, entry->name, entry->end, entry->part});
  }
  return keys;
}

std::vector<Entry> Folder::entries() const {
  std::vector<Entry> found;
  for (const fs::path& bucket : buckets()) {
    for (const std::string& name : names_in(bucket)) {
      if (std::optional<Entry> entry = find_entry(bucket / name)) found.push_back(std::move(*entry));
    }
  }
  return found;
}

bool Folder::store(const DiskKey& key, Parts payload) const {
  // Another process may sweep the file before it is locked, or clear the folder under it.
  return try_to_store(key, payload) || (errno == ENOENT && try_to_store(key, payload));
}

// No fsync: a killed process loses nothing that it renamed, and the checksum tells what a power cut has torn.
bool Folder::try_to_store(const DiskKey& key, Parts payload) const {
  if (!claim() || !make_private_folder(bucket_of(key.parent))) return false;
  std::string unfinished = root_ / kUnfinished;
  const Descriptor file(mkostemp(unfinished.data(), O_CLOEXEC));
  if (!file.is_open()) return false;
  flock(file.get(), LOCK_EX | LOCK_NB);  // tells sweep() that its writer lives
  if (write_entry(file.get(), key, payload) && rename(unfinished.c_str(), path_of(key).c_str()) == 0) return true;
  const int cause = errno;
  unlink(unfinished.c_str());
  errno = cause;
  return false;
}

bool Folder::mark_used(const DiskKey& key, Time when) const {
  const int64_t nanoseconds = when.time_since_epoch().count();
  const timespec time{.tv_sec = nanoseconds / std::nano::den, .tv_nsec = nanoseconds % std::nano::den};
  const std::array times = {time, time};
  return utimensat(AT_FDCWD, path_of(key).c_str(), times.data(), AT_SYMLINK_NOFOLLOW) == 0 || errno != ENOENT;
}

void Folder::sweep() const {
  for (const std::string& name : names_in(root_)) {
    if (name.size() != kUnfinished.size() || !name.starts_with(kUnfinished.substr(0, kUnfinished.find('X')))) continue;
    const fs::path path = root_ / name;
    const Descriptor file(open(path.c_str(), O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
    if (file.is_open() && flock(file.get(), LOCK_EX | LOCK_NB) == 0) unlink(path.c_str());
  }
}

void Folder::remove_empty_folders() const {
  for (const fs::path& bucket : buckets()) rmdir(bucket.c_str());
  rmdir(root_.c_str());
}

}  // namespace tidepool::disk

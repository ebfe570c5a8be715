#include "format/hub/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <optional>
#include <thread>

#include "base/log.h"
#include "base/printable.h"

namespace tidepool {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_to_write(const fs::path& path, const std::string& cause) {
  fail("cannot write {}: {}; set HF_HOME to a folder that is writable and has room", printable_path(path), cause);
}

void create_parent(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (error) fail_to_write(path, error.message());
}

// The lock that huggingface_hub takes too. The system releases it however the process ends.
class FileLock {
 public:
  FileLock(const fs::path& path, const std::function<void()>& while_waiting) {
    create_parent(path);
    if (try_lock(path)) return;
    log_info("waiting for another program that is downloading the same file");
    while (!try_lock(path)) {
      while_waiting();
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
  }

 private:
  bool try_lock(const fs::path& path) {
    file_.emplace(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0664));
    if (!file_->is_open()) fail_to_write(path, errno_text());
    if (flock(file_->get(), LOCK_EX | LOCK_NB) != 0) return errno != EWOULDBLOCK;  // some file systems have no locks
    struct stat status {};
    return fstat(file_->get(), &status) != 0 || status.st_nlink > 0;  // its last holder may have deleted the file
  }

  std::optional<Descriptor> file_;
};

void replace_file(const fs::path& path, const std::string& text) {
  create_parent(path);
  const fs::path draft = fmt::format("{}.{}.incomplete", path.string(), getpid());
  if (!(std::ofstream(draft) << text << std::flush)) fail_to_write(path, errno_text());
  fs::rename(draft, path);
}

std::vector<std::string> read_lines(const fs::path& path) {
  std::vector<std::string> lines;
  std::ifstream in(path);
  for (std::string line; std::getline(in, line);) lines.push_back(line);
  return lines;
}

// Zero if there is no such file.
uint64_t size_of(const fs::path& path) {
  std::error_code error;
  const uint64_t size = fs::file_size(path, error);
  return error ? 0 : size;
}

}  // namespace

RepositoryCache::RepositoryCache(const fs::path& root, const std::string& repository) {
  std::string name = "models--" + repository;
  name.replace(name.find('/'), 1, "--");
  folder_ = root / name;
  locks_ = root / ".locks" / name;
}

std::string RepositoryCache::main_commit() const {
  const std::vector<std::string> lines = read_lines(folder_ / "refs" / "main");
  return lines.empty() ? std::string() : lines[0];
}

std::vector<std::string> RepositoryCache::commits() const {
  std::vector<std::string> commits;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(folder_ / "snapshots", absent))
    commits.push_back(entry.path().filename());
  std::sort(commits.begin(), commits.end(), [&](const std::string& a, const std::string& b) {
    return fs::last_write_time(snapshot(a)) > fs::last_write_time(snapshot(b));
  });
  return commits;
}

std::vector<std::string> RepositoryCache::listed_files(const std::string& commit) const {
  return read_lines(folder_ / "listings" / commit);
}

std::vector<std::string> RepositoryCache::present_files(const std::string& commit) const {
  std::vector<std::string> names;
  std::error_code absent;
  for (const auto& entry : fs::recursive_directory_iterator(snapshot(commit), absent)) {
    if (entry.is_regular_file()) names.push_back(entry.path().lexically_relative(snapshot(commit)));
  }
  return names;
}

void RepositoryCache::add(RemoteRepository& remote, const std::string& name, const Progress& progress) const {
  const fs::path link = snapshot(remote.commit()) / name;
  if (fs::exists(link)) return;
  const RemoteFile file = remote.describe(name);
  const fs::path blob = folder_ / "blobs" / file.hash;
  create_parent(blob);
  create_parent(link);

  const FileLock lock(locks_ / (file.hash + ".lock"), [&] {
    const uint64_t done = size_of(PartialFile::path_for(blob));
    if (progress && done < file.size) progress(name, done, file.size);
  });
  if (!fs::exists(link)) {
    if (!fs::exists(blob) || size_of(blob) != file.size) remote.download(file, blob, progress);
    fs::remove(link);  // it may dangle
    std::error_code no_links;
    fs::create_symlink(blob.lexically_relative(link.parent_path()), link, no_links);
    if (no_links) fs::rename(blob, link);
  }
  if (progress) progress(name, file.size, file.size);
}

void RepositoryCache::set_main(const RemoteRepository& remote) const {
  std::string listing;
  for (const std::string& name : remote.files()) listing += name + '\n';
  replace_file(folder_ / "listings" / remote.commit(), listing);
  replace_file(folder_ / "refs" / "main", remote.commit());
}

}  // namespace tidepool

#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kv/disk/entry_file.h"

// Where entries lie. There is no index to fall out of step: names and modification times say everything, and each
// change is one rename or unlink, so processes share a folder without waiting for each other.
namespace tidepool::disk {

using Time = std::chrono::time_point<std::chrono::system_clock, std::chrono::nanoseconds>;

// What is known of an entry without opening it.
struct Entry {
  std::filesystem::path path;
  ShortName parent = 0;
  Digest name{};
  int end = 0;
  DiskKey::Part part = DiskKey::Part::chunk;
  size_t bytes = 0;  // of the file
  Time used;
};

// Empty unless this is a regular file with an entry's name.
std::optional<Entry> find_entry(const std::filesystem::path& path);

class Folder {
 public:
  // Everything of ours is in one subfolder of the user's, which may hold other things.
  explicit Folder(const std::filesystem::path& given);

  const std::filesystem::path& path() const { return root_; }
  std::filesystem::path path_of(const DiskKey& key) const;

  // Creates it if need be, and closes it to other users. Returns false with errno set.
  bool claim() const;
  // If so, what it holds cannot be trusted.
  bool belongs_to_another_user() const;

  // Empty if that would mean reading more than a few hundred names.
  std::optional<std::vector<DiskKey>> children(const Digest& parent) const;
  std::vector<Entry> entries() const;

  // The entry appears whole or not at all. Returns false with errno set.
  bool store(const DiskKey& key, Parts payload) const;
  // False if the entry is not there.
  bool mark_used(const DiskKey& key, Time when) const;

  // Removes what killed writers left unfinished.
  void sweep() const;
  void remove_empty_folders() const;

 private:
  std::filesystem::path bucket_of(const Digest& parent) const;
  std::vector<std::filesystem::path> buckets() const;
  bool try_to_store(const DiskKey& key, Parts payload) const;

  std::filesystem::path root_;
};

}  // namespace tidepool::disk

#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>

#include "kv/disk/disk_key.h"

// The bytes of one entry: a header and a payload under one checksum. docs/internals/disk-format.md has the table.
namespace tidepool::disk {

inline constexpr uint32_t kFormatVersion = 2;
inline constexpr size_t kHeaderBytes = 104;

enum class Verdict : uint8_t {
  intact,
  missing,
  unreadable,  // errno says why
  damaged,
  newer,         // of a later version of the format
  other_length,  // than the reader expects
};

// A payload that lies in several places, one after the other.
using Parts = std::span<const std::span<std::byte>>;
size_t total_bytes(Parts parts);

// Returns false with errno set.
bool write_entry(int descriptor, const DiskKey& key, Parts payload);

// Where to read a payload of so many bytes. Parts of another length refuse it.
using Place = std::function<Parts(size_t bytes)>;

// Unless the entry is intact, the parts may hold anything afterwards.
Verdict read_entry(const std::filesystem::path& path, const DiskKey& key, const Place& place);

// Reads all of it, and checks that it is filed under its own name.
Verdict verify_entry(const std::filesystem::path& path);

bool is_of_newer_version(const std::filesystem::path& path);

}  // namespace tidepool::disk

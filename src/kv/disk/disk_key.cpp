#include "kv/disk/disk_key.h"

#include <fmt/format.h>

namespace tidepool::disk {

ShortName shorten(const Digest& digest) {
  ShortName name = 0;
  for (size_t i = 0; i < sizeof name; ++i) name = name << 8 | digest[i];
  return name;
}

std::string file_name(const DiskKey& key) { return file_name(shorten(key.parent), key.name, key.end, key.part); }

std::string file_name(ShortName parent, const Digest& name, int end, DiskKey::Part part) {
  return fmt::format("{:016x}-{:02x}-{}.{}", parent, fmt::join(name, ""), end,
                     part == DiskKey::Part::chunk ? "chunk" : "state");
}

}  // namespace tidepool::disk

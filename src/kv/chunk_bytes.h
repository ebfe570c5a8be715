#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "device/device.h"

namespace tidepool {

// Where the bytes of a chunk lie. Any thread may copy them, to one run and back, while the chunk stays as it is. That
// run has no key codes, so it does not depend on the kind of index. They are made anew from its keys.
struct ChunkBytes {
  // Of a layer's codes.
  struct Keys {
    AttentionShape shape;
    size_t offset;  // within the pages, which are the part that precedes all sections of a cache
  };

  struct Part {
    Device* device;
    std::span<std::byte> bytes;
    bool is_pages = false;
    std::optional<Keys> codes_of;
  };

  std::vector<std::byte> pack() const;
  // Whether unpack() takes a run of that length: one from pack(), or one of version 1 of the disk format.
  bool takes(size_t packed_bytes) const { return stored_index_bits(packed_bytes).has_value(); }
  void unpack(std::span<const std::byte> packed) const;

  std::vector<Part> parts;

 private:
  size_t size(int index_bits) const;
  std::optional<int> stored_index_bits(size_t packed_bytes) const;
};

// Version 1 of the disk format had codes of so many bits a dimension, for a setting of `asked`.
constexpr int index_bits_in_version_1(int asked, int head_size) {
  return std::min(asked, std::max(1, 256 / head_size));
}

}  // namespace tidepool

#pragma once

#include <cstdint>
#include <string>

#include "base/digest.h"

namespace tidepool {

// Names some bytes that belong to a prefix. Neither text nor tokens are stored: a reader finds its own prefixes by
// hashing them.
struct DiskKey {
  enum class Part : uint8_t {
    chunk,  // the keys, values and index codes of up to 64 tokens
    state,  // recurrent state and rings after them
  };

  Digest parent{};  // the name of the full chunk before, or of the model and its settings
  Digest name{};    // a hash of the parent and these tokens
  int end = 0;      // tokens in the whole prefix
  Part part = Part::chunk;

  bool operator==(const DiskKey&) const = default;
};

namespace disk {

// The first eight bytes of a digest, which is what a file's name keeps of its parent.
using ShortName = uint64_t;
ShortName shorten(const Digest& digest);

std::string file_name(const DiskKey& key);
std::string file_name(ShortName parent, const Digest& name, int end, DiskKey::Part part);

}  // namespace disk
}  // namespace tidepool

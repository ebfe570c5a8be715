#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "base/digest.h"

namespace tidepool {

// A map that forgets whatever was used longest ago.
template <typename Value>
class Recent {
 public:
  explicit Recent(size_t capacity) : capacity_(capacity) {}

  std::optional<Value> find(const Digest& key) {
    const auto found = entries_.find(key);
    if (found == entries_.end()) return {};
    found->second.used_at = ++clock_;
    return found->second.value;
  }

  void put(const Digest& key, Value value) {
    entries_.insert_or_assign(key, Entry{std::move(value), ++clock_});
    if (entries_.size() <= capacity_) return;
    entries_.erase(std::ranges::min_element(entries_, {}, [](const auto& entry) { return entry.second.used_at; }));
  }

 private:
  struct Entry {
    Value value;
    uint64_t used_at;
  };

  size_t capacity_;
  std::map<Digest, Entry> entries_;
  uint64_t clock_ = 0;
};

}  // namespace tidepool

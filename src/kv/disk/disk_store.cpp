#include "kv/disk/disk_store.h"

#include <algorithm>
#include <utility>

#include "base/descriptor.h"
#include "base/log.h"
#include "base/memory_size.h"
#include "base/printable.h"
#include "kv/prefix/prefix_tree.h"

namespace tidepool::disk {
namespace {

// A writer takes stock each time it has written this share of the budget. That bounds what it adds unseen by others.
constexpr size_t kStocksPerBudget = 16;
constexpr size_t kMaxMissing = size_t{1} << 16;

Time now() { return std::chrono::system_clock::now(); }

bool disk_is_full() { return errno == ENOSPC || errno == EDQUOT; }

}  // namespace

DiskStore::DiskStore(const std::filesystem::path& folder, size_t budget_bytes)
    : folder_(folder), shown_path_(printable_path(folder_.path())), budget_bytes_(budget_bytes) {
  if (folder_.claim()) return;
  const int cause = errno;
  trusted_ = !folder_.belongs_to_another_user();
  errno = cause;
  if (trusted_) {
    warn_unwritable();
  } else {
    log_warning("the disk cache {} belongs to another user and is not used; choose another --kv-cache-dir",
                shown_path_);
  }
}

// Names are all that the folder knows, so an entry is recognised by hashing as many of our tokens as it has. Where a
// parent has too many children to list, each name that one of ours could have is tried.
std::vector<DiskKey> DiskStore::entries_within(const Digest& parent, int begin, std::span<const Token> tokens) const {
  std::vector<DiskKey> keys;
  if (!trusted_) return keys;
  const std::optional<std::vector<DiskKey>> listed = folder_.children(parent);
  for (auto length = static_cast<int>(tokens.size()); length > 0; --length) {
    if (listed && std::ranges::count(*listed, begin + length, &DiskKey::end) == 0) continue;
    const Digest name = chunk_name(parent, tokens.first(length));
    for (const DiskKey::Part part : {DiskKey::Part::chunk, DiskKey::Part::state}) {
      const DiskKey key{.parent = parent, .name = name, .end = begin + length, .part = part};
      if (listed ? std::ranges::count(*listed, key) > 0 : contains(key)) keys.push_back(key);
    }
  }
  return keys;
}

bool DiskStore::read(const DiskKey& key, const Place& place) {
  if (!trusted_) return false;
  const std::filesystem::path path = folder_.path_of(key);
  switch (read_entry(path, key, place)) {
    case Verdict::intact:
      return true;
    case Verdict::missing:  // evicted since it was listed
      break;
    case Verdict::unreadable:
      if (first_time(Trouble::unreadable))
        log_warning("cannot read the disk cache {}: {}; its text is computed again", shown_path_, errno_text());
      break;
    case Verdict::damaged:
      unlink(path.c_str());
      if (first_time(Trouble::damaged))
        log_warning("the disk cache {} has a damaged entry; its text is computed again", shown_path_);
      break;
    case Verdict::newer:
      if (first_time(Trouble::newer))
        log_warning("the disk cache {} has entries of a newer version; they are skipped and left alone", shown_path_);
      break;
    case Verdict::other_length:
      if (first_time(Trouble::other_length))
        log_warning("the disk cache {} has an entry of the wrong length; tidepool cache clear removes it", shown_path_);
      break;
  }
  return false;
}

void DiskStore::write(const DiskKey& key, Parts payload) {
  if (!trusted_) return;
  const bool is_chunk = key.part == DiskKey::Part::chunk;
  const ShortName name = shorten(key.name);
  const bool reachable = !missing_.contains(shorten(key.parent)) && (is_chunk || !missing_.contains(name));
  const bool stored = is_stored(key, kHeaderBytes + total_bytes(payload)) || (reachable && store(key, payload));
  if (!is_chunk) return;
  if (missing_.size() >= kMaxMissing) missing_.clear();
  if (stored) {
    missing_.erase(name);
  } else {
    missing_.insert(name);
  }
}

std::vector<size_t> DiskStore::touch(std::span<const DiskKey> keys) const {
  std::vector<size_t> missing;
  const Time first = now();
  for (size_t i = 0; trusted_ && i < keys.size(); ++i) {
    if (!folder_.mark_used(keys[i], first - std::chrono::microseconds(static_cast<int64_t>(i)))) missing.push_back(i);
  }
  return missing;
}

void DiskStore::take_stock() {
  if (!trusted_) return;
  folder_.sweep();
  inventory_ = Inventory(folder_.entries());
  stored_bytes_ = inventory_.bytes();
  bytes_since_stock_ = 0;
  room_bytes_ = budget_bytes_;
}

void DiskStore::settle() {
  if (bytes_since_stock_ > 0) take_stock();
  evict_to(budget_bytes_, std::nullopt);
}

void DiskStore::warn_unwritable() {
  if (!first_time(Trouble::unwritable)) return;
  log_warning("cannot write to the disk cache {}: {}; new text is cached in memory only", shown_path_, errno_text());
}

bool DiskStore::is_stored(const DiskKey& key, size_t file_bytes) {
  const std::optional<Entry> entry = find_entry(folder_.path_of(key));
  if (!entry) return false;
  // A reader stops at the first damaged entry. This mends the later ones, as their text is computed again.
  const bool suspect = entry->bytes != file_bytes || seen_[static_cast<size_t>(Trouble::damaged)];
  if (!suspect || verify_entry(entry->path) != Verdict::damaged) return true;
  unlink(entry->path.c_str());
  return false;
}

bool DiskStore::store(const DiskKey& key, Parts payload) {
  const size_t file_bytes = kHeaderBytes + total_bytes(payload);
  if (bytes_since_stock_ > room_bytes_ / kStocksPerBudget) take_stock();
  if (file_bytes > budget_bytes_ || !evict_to(budget_bytes_ - file_bytes, key)) {
    if (first_time(Trouble::over_budget)) {
      log_warning("the disk cache's {} do not hold the whole of this text; raise --kv-cache-budget",
                  format_memory_size(budget_bytes_));
    }
    return false;
  }
  evict_to(room_bytes_ - std::min(room_bytes_, file_bytes), key);
  if (!folder_.store(key, payload) && !store_on_full_disk(key, payload)) {
    warn_unwritable();
    return false;
  }
  folder_.mark_used(key, now());  // the kernel's own stamps are coarser
  if (std::optional<Entry> entry = find_entry(folder_.path_of(key))) inventory_.add(std::move(*entry));
  bytes_since_stock_ += file_bytes;
  stored_bytes_ = inventory_.bytes();
  return true;
}

// The disk may be smaller than the budget. Files take whole blocks, so more than the entry's size may have to go.
bool DiskStore::store_on_full_disk(const DiskKey& key, Parts payload) {
  constexpr int kTries = 3;
  const size_t file_bytes = kHeaderBytes + total_bytes(payload);
  for (int tries = 0; tries < kTries && disk_is_full() && inventory_.bytes() >= file_bytes; ++tries) {
    room_bytes_ = inventory_.bytes();
    evict_to(room_bytes_ - file_bytes, key);
    if (folder_.store(key, payload)) return true;
  }
  return false;
}

bool DiskStore::evict_to(size_t bytes, const std::optional<DiskKey>& incoming) {
  while (inventory_.bytes() > bytes) {
    const std::optional<Entry> victim = inventory_.take_victim(incoming, now());
    if (!victim) break;
    std::optional<Entry> present = find_entry(victim->path);
    if (present && present->used != victim->used) {
      inventory_.add(std::move(*present));  // used since stock was taken
    } else if (present && !is_of_newer_version(victim->path)) {
      unlink(victim->path.c_str());
    }
  }
  stored_bytes_ = inventory_.bytes();
  return inventory_.bytes() <= bytes;
}

}  // namespace tidepool::disk

#include "kv/disk/inventory.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace tidepool::disk {

using Part = DiskKey::Part;

bool Inventory::Older::operator()(const Entry& a, const Entry& b) const {
  return std::tie(a.used, a.path.native()) < std::tie(b.used, b.path.native());
}

Inventory::Inventory(std::vector<Entry> entries) {
  for (Entry& entry : entries) add(std::move(entry));
}

void Inventory::add(Entry entry) {
  if (const auto known = by_path_.find(entry.path.native()); known != by_path_.end()) take(known->second);
  const auto added = entries_.insert(std::move(entry)).first;
  by_path_.emplace(added->path.native(), added);
  bytes_ += added->bytes;
  link(*added, 1);
}

std::optional<Entry> Inventory::take_victim(const std::optional<DiskKey>& incoming) {
  const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) { return !is_needed(entry, incoming); });
  return found == entries_.end() ? std::nullopt : std::optional(take(found));
}

std::vector<Entry> Inventory::prefix_ends() const {
  std::vector<Entry> ends;
  std::copy_if(entries_.rbegin(), entries_.rend(), std::back_inserter(ends), [&](const Entry& entry) {
    return entry.part == Part::chunk && nodes_.at(shorten(entry.name)).chunks_after == 0;
  });
  return ends;
}

Entry Inventory::take(Entries::const_iterator position) {
  Entry entry = std::move(entries_.extract(position).value());
  by_path_.erase(entry.path.native());
  bytes_ -= entry.bytes;
  link(entry, -1);
  return entry;
}

void Inventory::link(const Entry& entry, int change) {
  Node& own = nodes_[shorten(entry.name)];
  Node& parent = nodes_[entry.parent];
  if (entry.part == Part::chunk) {
    own.parent = change > 0 ? std::optional(entry.parent) : std::nullopt;
    parent.chunks_after += change;
  } else {
    own.has_state = change > 0;
    own.states_needing += change;
    parent.states_needing += change;
  }
}

std::optional<ShortName> Inventory::last_state_before(const DiskKey& key) const {
  std::optional<ShortName> name = shorten(key.parent);
  for (size_t steps = 0; name && steps <= nodes_.size(); ++steps) {  // bounded, as names are not proof against a loop
    const auto node = nodes_.find(*name);
    if (node == nodes_.end()) break;
    if (node->second.has_state) return name;
    name = node->second.parent;
  }
  return {};
}

bool Inventory::is_needed(const Entry& entry, const std::optional<DiskKey>& incoming) const {
  const ShortName name = shorten(entry.name);
  // A stateful model resumes only from a state, so a prefix must not trade its last one for more chunks.
  if (entry.part == Part::state)
    return incoming && incoming->part == Part::chunk && last_state_before(*incoming) == name;
  if (incoming && (entry.name == incoming->parent || entry.name == incoming->name)) return true;
  const Node& node = nodes_.at(name);
  return node.chunks_after > 0 || node.states_needing > 0;
}

}  // namespace tidepool::disk

#include "kv/disk/inventory.h"

#include <algorithm>
#include <bit>
#include <tuple>
#include <utility>

#include "device/page_format.h"

namespace tidepool::disk {

using Part = DiskKey::Part;

bool Inventory::Older::operator()(const Item* a, const Item* b) const {
  return std::tie(a->entry.used, a->entry.path.native()) < std::tie(b->entry.used, b->entry.path.native());
}

const Entry* Inventory::Node::find(Part part) const {
  const auto found = std::ranges::find(items, part, [](const Item* item) { return item->entry.part; });
  return found == items.end() ? nullptr : &(*found)->entry;
}

// Chunks come first, since a state's cost is measured by its chunk.
Inventory::Inventory(std::vector<Entry> entries) {
  std::partition(entries.begin(), entries.end(), [](const Entry& entry) { return entry.part == Part::chunk; });
  for (Entry& entry : entries) add(std::move(entry));
}

void Inventory::add(Entry entry) {
  if (const auto known = items_.find(entry.path.native()); known != items_.end()) take(known->second);
  Item& item = items_[entry.path.native()];
  item.cost = cost_of(entry);
  item.entry = std::move(entry);
  bytes_ += item.entry.bytes;
  nodes_[shorten(item.entry.name)].items.push_back(&item);
  link(item.entry, 1);
}

// A state stands for the whole prefix, with its chunks.
size_t Inventory::cost_of(const Entry& entry) const {
  const size_t tokens = std::max(1, entry.end);
  size_t cost = std::max<size_t>(1, kChunkTokens / tokens);
  if (const auto node = nodes_.find(shorten(entry.name)); entry.part == Part::state && node != nodes_.end()) {
    if (const Entry* chunk = node->second.find(Part::chunk))
      cost += entry.bytes * kChunkTokens / std::max<size_t>(1, chunk->bytes * tokens);
  }
  return std::bit_floor(cost);
}

std::optional<Entry> Inventory::take_victim(const std::optional<DiskKey>& incoming, Time now) {
  const auto weighted_age = [&](const Item& item) {
    return std::chrono::duration<double>(now - item.entry.used).count() * static_cast<double>(item.cost);
  };
  const Item* victim = nullptr;
  for (const auto& [cost, items] : unneeded_) {
    const auto oldest = std::ranges::find_if(
        items, [&](const Item* item) { return !incoming || !is_continued_by(item->entry, *incoming); });
    if (oldest != items.end() && (victim == nullptr || weighted_age(**oldest) > weighted_age(*victim)))
      victim = *oldest;
  }
  return victim == nullptr ? std::nullopt : std::optional(take(*victim));
}

std::vector<Entry> Inventory::prefix_ends() const {
  std::vector<Entry> ends;
  for (const auto& [name, node] : nodes_) {
    if (const Entry* chunk = node.find(Part::chunk); chunk != nullptr && node.chunks_after == 0) ends.push_back(*chunk);
  }
  std::ranges::sort(ends, std::greater(), [](const Entry& entry) { return std::tie(entry.used, entry.path); });
  return ends;
}

Entry Inventory::take(const Item& item) {
  unneeded_[item.cost].erase(&item);
  std::erase(nodes_.at(shorten(item.entry.name)).items, &item);
  Entry entry = std::move(items_.extract(item.entry.path.native()).mapped().entry);
  bytes_ -= entry.bytes;
  link(entry, -1);
  return entry;
}

void Inventory::link(const Entry& entry, int change) {
  Node& parent = nodes_[entry.parent];
  (entry.part == Part::chunk ? parent.chunks_after : parent.states_after) += change;
  review(entry.parent);
  review(shorten(entry.name));
}

// Brings `unneeded_` up to date with a node, and drops the node if nothing is left of it.
void Inventory::review(ShortName name) {
  const Node& node = nodes_[name];
  const bool chunk_is_needed = node.chunks_after + node.states_after > 0 || node.find(Part::state) != nullptr;
  for (const Item* item : node.items) {
    if (item->entry.part == Part::chunk && chunk_is_needed) {
      unneeded_[item->cost].erase(item);
    } else {
      unneeded_[item->cost].insert(item);
    }
  }
  if (node.items.empty() && !chunk_is_needed) nodes_.erase(name);
}

std::optional<ShortName> Inventory::last_state_before(const DiskKey& key) const {
  ShortName name = shorten(key.parent);
  for (size_t steps = 0; steps < nodes_.size(); ++steps) {  // bounded, as names are not proof against a loop
    const auto node = nodes_.find(name);
    if (node == nodes_.end()) break;
    if (node->second.find(Part::state) != nullptr) return name;
    const Entry* chunk = node->second.find(Part::chunk);
    if (chunk == nullptr) break;
    name = chunk->parent;
  }
  return {};
}

// A stateful model resumes only from a state, so a prefix must not trade its last one for more chunks.
bool Inventory::is_continued_by(const Entry& entry, const DiskKey& incoming) const {
  if (entry.part == Part::chunk) return entry.name == incoming.parent || entry.name == incoming.name;
  return incoming.part == Part::chunk && last_state_before(incoming) == shorten(entry.name);
}

}  // namespace tidepool::disk

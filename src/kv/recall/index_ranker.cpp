#include "kv/recall/index_ranker.h"

#include <algorithm>

#include "base/error.h"
#include "device/transfer.h"

namespace tidepool {

IndexRanker::IndexRanker(std::span<const AttentionShape> layers, const KvConfig& config) {
  for (const AttentionShape& shape : layers) {
    const size_t section = shape.window == 0 ? chunk_index_bytes(shape) : 0;
    const size_t all = section * config.index_slots();
    const bool on_host = device_bytes_ + all > config.max_index_bytes;
    size_t& end = on_host ? host_bytes_ : device_bytes_;
    layers_.push_back({.shape = shape, .section_bytes = section, .on_host = on_host, .offset = end});
    end += all;
  }
}

void IndexRanker::plan(MemoryUse& use) const {
  use.index_bytes += device_bytes_ + layers_.size() * sizeof(IndexedLayer);
  use.host_bytes += host_bytes_;
}

void IndexRanker::allocate(Device& device) {
  on_device_ = device.allocate(device_bytes_);
  if (host_bytes_ > 0) on_host_ = device.allocate_host(host_bytes_);
  if (on_host_.location() == Location::pageable)
    fail("the rest of the index needs pinned host memory, and there is none; raise --kvflash-index-memory");

  std::vector<IndexedLayer> indexed;
  size_t offset = 0;
  for (int layer = 0; layer < std::ssize(layers_); offset += layers_[layer++].shape.chunk_bytes()) {
    if (index(layer) == nullptr) continue;
    indexed.push_back({.shape = layers_[layer].shape, .offset = offset, .index = index(layer)});
    indexing_.most_kv_heads = std::max(indexing_.most_kv_heads, layers_[layer].shape.kv_heads);
  }
  indexing_.layer_count = static_cast<int>(indexed.size());
  indexed.resize(layers_.size());  // as planned
  indexed_layers_ = upload(device, indexed);
  indexing_.layers = indexed_layers_.data<IndexedLayer>();
  device_ = &device;
}

void IndexRanker::note_chunk(const std::byte* pages, int slot) {
  indexing_.chunk = pages;
  indexing_.id = slot;
  if (indexing_.layer_count > 0) device_->index_keys(indexing_);
}

IndexSections::Array IndexRanker::sections(int layer) const {
  const auto& [shape, bytes, on_host, offset] = layers_[layer];
  std::byte* data = (on_host ? on_host_ : on_device_).data();
  return {.data = data != nullptr && bytes > 0 ? data + offset : nullptr,
          .section_bytes = bytes,
          .location = on_host ? Location::pinned : Location::device};
}

uint8_t* IndexRanker::index(int layer) const { return reinterpret_cast<uint8_t*>(sections(layer).data); }

}  // namespace tidepool

#include "kv/recall/index_ranker.h"

#include "base/error.h"

namespace tidepool {

IndexRanker::IndexRanker(std::span<const AttentionShape> layers, const KvConfig& config) {
  for (const AttentionShape& shape : layers) {
    const size_t section = shape.window == 0 ? shape.chunk_index_bytes() : 0;
    const size_t all = section * config.index_slots();
    const bool on_host = device_bytes_ + all > config.max_index_bytes;
    size_t& end = on_host ? host_bytes_ : device_bytes_;
    layers_.push_back({.section_bytes = section, .on_host = on_host, .offset = end});
    end += all;
  }
}

void IndexRanker::plan(MemoryUse& use) const {
  use.index_bytes += device_bytes_;
  use.host_bytes += host_bytes_;
}

void IndexRanker::allocate(Device& device) {
  on_device_ = device.allocate(device_bytes_);
  if (host_bytes_ > 0) on_host_ = device.allocate_host(host_bytes_);
  if (on_host_.location() == Location::pageable)
    fail("the rest of the index needs pinned host memory, and there is none; raise --kvflash-index-memory");
}

IndexSections::Array IndexRanker::sections(int layer) const {
  const auto& [bytes, on_host, offset] = layers_[layer];
  std::byte* data = (on_host ? on_host_ : on_device_).data();
  return {.data = data != nullptr && bytes > 0 ? data + offset : nullptr,
          .section_bytes = bytes,
          .location = on_host ? Location::pinned : Location::device};
}

uint8_t* IndexRanker::index(int layer) const { return reinterpret_cast<uint8_t*>(sections(layer).data); }

}  // namespace tidepool

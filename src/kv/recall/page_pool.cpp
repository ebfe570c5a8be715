#include "kv/recall/page_pool.h"

#include "device/transfer.h"

namespace tidepool {

std::vector<PoolLayer> PagePool::lay_out(std::span<const AttentionShape> layers, const KvConfig& config,
                                         Regions& regions) {
  // One chunk's entries for all layers lie together, so that one fill forgets it.
  int stride = 0;
  for (const AttentionShape& shape : layers) stride += shape.kv_heads * kChunkPages;
  auto* slot_of = regions.ones.take<int32_t>(config.paged() ? static_cast<size_t>(config.index_slots()) * stride : 0);
  auto* counters = regions.zeros.take<PoolCounters>(1);

  std::vector<PoolLayer> result;
  const int slots = config.pool_tokens / kPageTokens;
  for (const AttentionShape& shape : layers) {
    const size_t all_slots = static_cast<size_t>(shape.kv_heads) * slots;
    result.push_back({.slots = slots,
                      .pages = regions.pages.take<std::byte>(all_slots * shape.page_bytes()),
                      .slot_of = slot_of,
                      .slot_of_stride = stride,
                      .owners = regions.ones.take<int32_t>(all_slots),
                      .used_at = regions.zeros.take<uint32_t>(all_slots),
                      .clocks = regions.zeros.take<uint32_t>(shape.kv_heads),
                      .counters = counters});
    if (slot_of != nullptr) slot_of += static_cast<size_t>(shape.kv_heads) * kChunkPages;
  }
  return result;
}

PagePool::PagePool(Device& device, std::span<const AttentionShape> layers, const KvConfig& config) : device_(device) {
  Regions sizes;
  lay_out(layers, config, sizes);
  pages_ = device.allocate(sizes.pages.bytes());
  zeros_ = device.allocate(sizes.zeros.bytes());
  ones_ = device.allocate(sizes.ones.bytes());
  device.fill(zeros_.data(), 0, zeros_.bytes());
  device.fill(ones_.data(), 0xff, ones_.bytes());
  Regions regions{Arena(pages_.data()), Arena(zeros_.data()), Arena(ones_.data())};
  layers_ = lay_out(layers, config, regions);
}

void PagePool::add_memory(std::span<const AttentionShape> layers, const KvConfig& config, MemoryUse& use) {
  Regions sizes;
  lay_out(layers, config, sizes);
  use.pool_bytes += sizes.pages.bytes();
  use.index_bytes += sizes.zeros.bytes() + sizes.ones.bytes();
}

void PagePool::forget(int index_slot) {
  const PoolLayer& first = layers_.front();
  const auto entries = static_cast<size_t>(first.slot_of_stride);
  device_.fill(first.slot_of + index_slot * entries, 0xff, entries * sizeof(int32_t));
}

PoolCounters PagePool::read_counters() { return download(device_, layers_.front().counters, 1).front(); }

std::vector<float> PagePool::read_residency(std::span<const AttentionShape> shapes, int chunks) {
  const PoolLayer& first = layers_.front();
  const auto stride = static_cast<size_t>(first.slot_of_stride);
  const std::vector<int32_t> slot_of = download(device_, first.slot_of, chunks * stride);
  std::vector<float> shares(chunks);
  for (size_t i = 0; i < layers_.size(); ++i) {
    const PoolLayer& layer = layers_[i];
    const std::vector<int32_t> owners =
        download(device_, layer.owners, static_cast<size_t>(shapes[i].kv_heads) * layer.slots);
    for (int at = 0; at < std::ssize(owners); ++at) {
      const int page = owners[at];
      if (page < 0 || page / kChunkPages >= chunks) continue;
      const size_t entry = page / kChunkPages * stride + (layer.slot_of - first.slot_of) +
                           static_cast<size_t>(at / layer.slots) * kChunkPages + page % kChunkPages;
      if (slot_of[entry] == at % layer.slots) shares[page / kChunkPages] += 1 / static_cast<float>(stride);
    }
  }
  return shares;
}

}  // namespace tidepool

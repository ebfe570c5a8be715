#pragma once

#include <span>
#include <vector>

#include "device/arena.h"
#include "device/device.h"
#include "kv/kv_config.h"

namespace tidepool {

// The memory of the device's page cache. Device::fetch_pages alone decides what it holds.
class PagePool {
 public:
  PagePool(Device& device, std::span<const AttentionShape> layers, const KvConfig& config);

  static void add_memory(std::span<const AttentionShape> layers, const KvConfig& config, MemoryUse& use);

  const PoolLayer& layer(int index) const { return layers_[index]; }

  // Drops any copies of the pages of the chunk in this slot, because that is about to change or has gone.
  void forget(int index_slot);

  PoolCounters read_counters();
  // For the chunks in so many leading index slots, the share of their pages that the pool holds.
  std::vector<float> read_residency(std::span<const AttentionShape> shapes, int chunks);

 private:
  // The tables start as all zeros or all ones.
  struct Regions {
    Arena pages;
    Arena zeros;
    Arena ones;
  };

  static std::vector<PoolLayer> lay_out(std::span<const AttentionShape> layers, const KvConfig& config,
                                        Regions& regions);

  Device& device_;
  Buffer pages_;
  Buffer zeros_;
  Buffer ones_;
  std::vector<PoolLayer> layers_;
};

}  // namespace tidepool

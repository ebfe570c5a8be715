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

  // Drops any copies of a chunk's pages, because it is about to change.
  void forget(int chunk);

  PoolCounters read_counters();
  // For each chunk id below `chunks`, the share of its pages that the pool holds.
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

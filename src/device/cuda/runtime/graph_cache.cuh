#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <unordered_map>

#include "device/cuda/runtime/context.cuh"

namespace tidepool::cuda {

// One graph for each shape of step. They take memory of the driver's, and a plan leaves a fixed amount for that.
class GraphCache {
 public:
  static constexpr size_t kMaxGraphs = 96;
  // Recording takes far longer than launching kernels one by one. So once the cache is full, only one in so many misses
  // replaces a graph.
  static constexpr int kMissesPerRecording = 32;

  explicit GraphCache(cudaStream_t stream) : stream_(stream) {}

  // Launches the key's graph, or else the work that `enqueue` gives to the stream, which it may record for that.
  void launch(uint64_t key, const std::function<void()>& enqueue);
  // Waits for the stream.
  void clear();

 private:
  using Graph = std::unique_ptr<CUgraphExec_st, decltype(&cudaGraphExecDestroy)>;

  struct Entry {
    Graph graph;
    uint64_t used_at = 0;
  };

  Graph record(const std::function<void()>& enqueue);
  void evict();

  cudaStream_t stream_;
  std::unordered_map<uint64_t, Entry> entries_;
  uint64_t launches_ = 0;
  uint64_t misses_ = 0;
};

}  // namespace tidepool::cuda

#include <algorithm>

#include "device/cuda/runtime/graph_cache.cuh"

namespace tidepool::cuda {

void GraphCache::launch(uint64_t key, const std::function<void()>& enqueue) {
  auto found = entries_.find(key);
  if (found == entries_.end()) {
    if (entries_.size() == kMaxGraphs) {
      if (++misses_ % kMissesPerRecording != 0) return enqueue();
      evict();
    }
    found = entries_.emplace(key, Entry{.graph = record(enqueue)}).first;
  }
  found->second.used_at = ++launches_;
  TIDEPOOL_CUDA_CHECK(cudaGraphLaunch(found->second.graph.get(), stream_));
}

void GraphCache::clear() {
  TIDEPOOL_CUDA_CHECK(cudaStreamSynchronize(stream_));
  entries_.clear();
}

// The capture is local to this thread, so others may go on pinning memory and copying chunks.
GraphCache::Graph GraphCache::record(const std::function<void()>& enqueue) {
  TIDEPOOL_CUDA_CHECK(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal));
  cudaGraph_t recording = nullptr;
  try {
    enqueue();
  } catch (...) {
    if (cudaStreamEndCapture(stream_, &recording) == cudaSuccess) cudaGraphDestroy(recording);
    throw;
  }
  TIDEPOOL_CUDA_CHECK(cudaStreamEndCapture(stream_, &recording));
  cudaGraphExec_t graph = nullptr;
  const cudaError_t status = cudaGraphInstantiate(&graph, recording, 0);
  cudaGraphDestroy(recording);
  check(status, "cudaGraphInstantiate");
  return {graph, cudaGraphExecDestroy};
}

// The least recently used. It may still be running.
void GraphCache::evict() {
  TIDEPOOL_CUDA_CHECK(cudaStreamSynchronize(stream_));
  entries_.erase(std::min_element(entries_.begin(), entries_.end(),
                                  [](const auto& a, const auto& b) { return a.second.used_at < b.second.used_at; }));
}

}  // namespace tidepool::cuda

#pragma once

#include <memory>

#include "device/cuda/runtime/context.cuh"

namespace tidepool::cuda {

// A point in one stream that another, or the host, can wait for.
class Event {
 public:
  Event() {
    cudaEvent_t event = nullptr;
    TIDEPOOL_CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    event_.reset(event);
  }

  void record(cudaStream_t stream) const { TIDEPOOL_CUDA_CHECK(cudaEventRecord(event_.get(), stream)); }
  void hold_back(cudaStream_t stream) const { TIDEPOOL_CUDA_CHECK(cudaStreamWaitEvent(stream, event_.get())); }
  void wait() const { TIDEPOOL_CUDA_CHECK(cudaEventSynchronize(event_.get())); }

 private:
  std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> event_{nullptr, cudaEventDestroy};
};

// A second stream, on which data comes from the host while the first one computes.
class CopyLane {
 public:
  CopyLane() {
    cudaStream_t stream = nullptr;
    TIDEPOOL_CUDA_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    stream_.reset(stream);
  }

  cudaStream_t stream() const { return stream_.get(); }
  // Later work on one stream waits for what the other has been given so far.
  void wait_for(cudaStream_t other) const { event_.record(other), event_.hold_back(stream()); }
  void hold_back(cudaStream_t other) const { event_.record(stream()), event_.hold_back(other); }

 private:
  std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> stream_{nullptr, cudaStreamDestroy};
  Event event_;
};

}  // namespace tidepool::cuda

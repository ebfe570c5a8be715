#include <cuda_runtime.h>

#include <vector>

// Work runs in the order of the calls, whatever its stream, so streams and events have nothing to do.

struct CUstream_st {};
struct CUevent_st {};
struct CUgraph_st {
  std::vector<std::function<void()>> work;
};
struct CUgraphExec_st : CUgraph_st {};

namespace {

thread_local cudaGraph_t recording = nullptr;

cudaError_t wait() { return recording == nullptr ? cudaSuccess : cudaErrorStreamCaptureUnsupported; }

template <typename T>
cudaError_t create(T** handle, T object = {}) {
  *handle = new T(std::move(object));
  return cudaSuccess;
}

template <typename T>
cudaError_t destroy(T* handle) {
  delete handle;
  return cudaSuccess;
}

}  // namespace

cudaError_t tidepool::emulator::enqueue(std::function<void()> work) {
  recording == nullptr ? work() : recording->work.push_back(std::move(work));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, int /*flags*/) { return create(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return destroy(stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t /*stream*/) { return wait(); }
cudaError_t cudaStreamQuery(cudaStream_t /*stream*/) { return wait(); }
cudaError_t cudaStreamWaitEvent(cudaStream_t /*stream*/, cudaEvent_t /*event*/) { return cudaSuccess; }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int /*flags*/) { return create(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return destroy(event); }
cudaError_t cudaEventRecord(cudaEvent_t /*event*/, cudaStream_t /*stream*/) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t /*event*/) { return wait(); }

cudaError_t cudaStreamBeginCapture(cudaStream_t /*stream*/, int /*mode*/) {
  return recording == nullptr ? create(&recording) : cudaErrorStreamCaptureUnsupported;
}

cudaError_t cudaStreamEndCapture(cudaStream_t /*stream*/, cudaGraph_t* graph) {
  *graph = std::exchange(recording, nullptr);
  return *graph == nullptr ? cudaErrorInvalidValue : cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, int /*flags*/) {
  return create(executable, {*graph});
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t /*stream*/) {
  if (recording != nullptr) return cudaErrorStreamCaptureUnsupported;
  for (const auto& work : executable->work) work();
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return destroy(graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return destroy(executable); }

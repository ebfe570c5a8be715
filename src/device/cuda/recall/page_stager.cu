#include <algorithm>
#include <cstring>

#include "device/cuda/recall/page_stager.cuh"

namespace tidepool::cuda {
namespace {

constexpr int kMostThreads = 4;  // which copy about as fast as a bus

__global__ void __launch_bounds__(kCopyThreads) scatter_pages(const PageStager::Wave* wave, int count, int page_bytes) {
  begin_kernel();
  for (int i = blockIdx.x; i < count; i += gridDim.x)
    copy_page(wave->places[i], wave->pages + i * page_bytes, page_bytes);
}

}  // namespace

PageStager::PageStager(const Context& context, size_t mailbox_bytes) : context_(context) {
  const size_t bytes = 2 * sizeof(Wave) + mailbox_bytes;
  void* data = nullptr;
  TIDEPOOL_CUDA_CHECK(cudaHostAlloc(&data, bytes, cudaHostAllocMapped | cudaHostAllocPortable));
  pinned_ = {data, bytes, Location::pinned, cudaFreeHost};
}

void PageStager::copy(std::span<const Copy> copies, int page_bytes) {
  const size_t wave_pages = std::min<size_t>(Wave::kMostPages, sizeof(Wave::pages) / page_bytes);
  for (size_t first = 0; first < copies.size(); first += wave_pages, next_wave_ ^= 1) {
    if (!threads_) threads_.emplace(std::min(kMostThreads, ThreadPool::resolve_size(context_.host_threads())));
    const auto count = static_cast<int>(std::min(wave_pages, copies.size() - first));
    Wave* wave = pinned_.data<Wave>() + next_wave_;
    scattered_[next_wave_].wait();
    threads_->for_each(count, [&](int i, int /*thread*/) {
      wave->places[i] = copies[first + i].to;
      std::memcpy(wave->pages + i * page_bytes, copies[first + i].from, page_bytes);
    });
    context_.launch(scatter_pages, {std::min(count, kCopyBlocks), kCopyThreads}, wave, count, page_bytes);
    scattered_[next_wave_].record(context_.stream());
  }
}

}  // namespace tidepool::cuda

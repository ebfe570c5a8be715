#include "kv/store/host_tier.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "base/arithmetic.h"
#include "base/future.h"
#include "base/log.h"

namespace tidepool {

HostTier::HostTier(Device& device, int chunks, size_t chunk_bytes, size_t slab_bytes)
    : device_(device),
      chunks_(chunks),
      chunk_bytes_(chunk_bytes),
      chunks_per_slab_(static_cast<int>(std::max<size_t>(1, slab_bytes / chunk_bytes))) {
  expect(0);
}

Buffer HostTier::allocate(size_t slab) const {
  return device_.allocate_host(chunk_bytes_ *
                               std::min(chunks_per_slab_, chunks_ - static_cast<int>(slab) * chunks_per_slab_));
}

// Without a thread, the slab is taken when it is reserved.
void HostTier::expect(int chunk) try {
  const size_t last_wanted = std::min(chunk + chunks_per_slab_, chunks_ - 1) / chunks_per_slab_;
  for (size_t slab = slabs_.size() + coming_.size(); slab <= last_wanted; ++slab) {
    const auto task = std::make_shared<std::packaged_task<Buffer()>>([this, slab] { return allocate(slab); });
    std::future<Buffer> coming = task->get_future();
    workers_.post([this, task] {
      (*task)();
      signal_arrival();
    });
    coming_.push_back(std::move(coming));
  }
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
}

void HostTier::signal_arrival() {
  const std::lock_guard lock(mutex_);
  if (wakeup_) wakeup_->signal();
}

bool HostTier::prepare(int chunks, const Wakeup& wakeup) {
  const int missing = ceil_div(chunks, chunks_per_slab_) - static_cast<int>(slabs_.size());
  if (missing <= 0) return true;
  {
    const std::lock_guard lock(mutex_);
    wakeup_ = wakeup;
  }
  expect(chunks - 1 + (kSlabsAhead - 1) * chunks_per_slab_);
  return std::all_of(coming_.begin(), coming_.begin() + std::min<ptrdiff_t>(missing, std::ssize(coming_)),
                     [](const auto& slab) { return is_ready(slab); });
}

int HostTier::reserve(int chunks) {
  const auto ready = [&] { return std::min(chunks_, static_cast<int>(slabs_.size()) * chunks_per_slab_); };
  // A failure in the background may lie far back, or be due to a later slab, so it gets a second try alone.
  for (int failures = 0; ready() < chunks && failures < 2;) {
    try {
      if (failures == 0) expect(chunks - 1);
      slabs_.push_back(coming_.empty() ? allocate(slabs_.size()) : coming_.front().get());
      if (!coming_.empty()) coming_.pop_front();
    } catch (const std::exception&) {
      coming_.clear();
      ++failures;
    }
  }
  return ready();
}

ChunkBacking HostTier::backing(int chunk) {
  if (reserve(chunk + 1) <= chunk) throw std::bad_alloc();
  expect(chunk);
  const Buffer& slab = slabs_[chunk / chunks_per_slab_];
  if (slab.location() == Location::pageable && !std::exchange(any_pageable_, true)) {
    log_warning("host memory cannot be pinned; pages will be staged from pageable memory, which is slower");
  }
  return {slab.data() + chunk % chunks_per_slab_ * chunk_bytes_, slab.location()};
}

}  // namespace tidepool

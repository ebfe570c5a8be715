#include "kv/disk/disk_tier.h"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "base/log.h"
#include "kv/disk/disk_store.h"

namespace tidepool {
namespace {

// Queued payloads are host memory that no plan accounts for.
constexpr size_t kShortQueueBytes = size_t{256} << 20;

}  // namespace

// The thread that makes every change to the folder, in the order asked.
class DiskTier::Writer {
 public:
  Writer(const std::filesystem::path& folder, size_t budget_bytes)
      : store(folder, budget_bytes), thread_([this] { work(); }) {}

  ~Writer() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    changed_.notify_all();
    thread_.join();
  }

  void enqueue(std::function<void()> run, size_t bytes = 0, std::optional<DiskKey> written = {}) {
    {
      const std::lock_guard lock(mutex_);
      jobs_.push_back({std::move(run), bytes, written});
      queued_bytes += bytes;
    }
    changed_.notify_all();
  }

  void wait_until_idle() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return jobs_.empty(); });
  }

  void wait_until_short() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return queued_bytes < kShortQueueBytes; });
  }

  bool will_write(const DiskKey& key) {
    const std::lock_guard lock(mutex_);
    return std::ranges::any_of(jobs_, [&](const Job& job) { return job.written == key; });
  }

  disk::DiskStore store;
  std::atomic<size_t> queued_bytes = 0;

 private:
  struct Job {
    std::function<void()> run;
    size_t bytes = 0;
    std::optional<DiskKey> written;
  };

  void work() {
    // Under `ulimit -f` a write then fails, as on a full disk, instead of ending the process.
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);

    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return stopping_ || !jobs_.empty(); });
      if (jobs_.empty()) return;
      Job& job = jobs_.front();  // stays queued until it is done
      lock.unlock();
      try {
        std::exchange(job.run, nullptr)();
      } catch (const std::exception& error) {
        log_warning("the disk cache skips a change: {}", error.what());
      }
      lock.lock();
      queued_bytes -= job.bytes;
      jobs_.pop_front();
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> jobs_;
  bool stopping_ = false;
  std::thread thread_;
};

DiskTier::DiskTier(const std::filesystem::path& folder, size_t budget_bytes)
    : writer_(std::make_unique<Writer>(folder, budget_bytes)) {
  writer_->enqueue([this] { writer_->store.take_stock(); });
}

DiskTier::~DiskTier() { flush(); }

std::vector<DiskKey> DiskTier::list(const Digest& parent) { return writer_->store.list(parent); }

bool DiskTier::lacks(const DiskKey& key) const { return !writer_->will_write(key) && writer_->store.lacks(key); }

bool DiskTier::read(const DiskKey& key, std::span<const std::span<std::byte>> into) {
  return writer_->store.read(key, into);
}

void DiskTier::write(const DiskKey& key, Bytes bytes) {
  const size_t size = bytes->size();
  writer_->wait_until_short();
  writer_->enqueue([this, key, payload = std::move(bytes)] { writer_->store.write(key, *payload); }, size, key);
}

bool DiskTier::ready_to_write() const { return writer_->queued_bytes < kShortQueueBytes; }

void DiskTier::flush() {
  writer_->enqueue([this] { writer_->store.settle(); });
  writer_->wait_until_idle();
}

void DiskTier::touch(std::vector<DiskKey> keys) {
  writer_->enqueue([this, used = std::move(keys)] { writer_->store.touch(used); });
}

size_t DiskTier::stored_bytes() const { return writer_->store.stored_bytes(); }

}  // namespace tidepool

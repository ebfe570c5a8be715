#include "base/thread_pool.h"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <fstream>
#include <limits>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "base/control_group.h"
#include "base/error.h"

namespace tidepool {
namespace {

constexpr int kSpinsBeforeSleep = 4096;

int physical_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return 1;
  std::set<std::string> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::string siblings = std::to_string(cpu);
    std::ifstream(fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu)) >> siblings;
    cores.insert(siblings);
  }
  return std::max(1, static_cast<int>(cores.size()));
}

// A container may see every core of its host and be allowed the time of only a few.
int cores_within_quota(int cores) {
  for (const std::filesystem::path& group : control_groups()) {
    int64_t quota = 0;
    int64_t period = 0;
    std::ifstream(group / "cpu.max") >> quota >> period;
    if (quota > 0 && period > 0) cores = static_cast<int>(std::clamp<int64_t>(quota / period, 1, cores));
  }
  return cores;
}

// Returns the atomic's value once it satisfies `ready`.
template <typename Ready>
int await(const std::atomic<int>& value, Ready ready) {
  for (int spins = 0;; ++spins) {
    const int seen = value.load(std::memory_order_acquire);
    if (ready(seen)) return seen;
    if (spins >= kSpinsBeforeSleep) value.wait(seen);
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

}  // namespace

// A loop ends when its tasks are done, not when every thread has looked in: a descheduled thread delays nobody.
struct ThreadPool::Shared {
  // One thread's part of a loop. Whoever lowers the count has claimed a task, and only then may read the loop.
  struct alignas(64) Share {
    std::atomic<int> unclaimed = 0;
    int end = 0;
  };

  explicit Shared(int threads) : shares(threads) {}
  ~Shared() {
    loop = kLeave;
    loop.notify_all();
  }

  void work(int thread) {
    int done = 0;
    for (size_t i = 0; i < shares.size(); ++i) {
      Share& share = shares[(thread + i) % shares.size()];
      for (int left = share.unclaimed.load(std::memory_order_relaxed); left > 0;) {
        if (!share.unclaimed.compare_exchange_weak(left, left - 1, std::memory_order_acquire)) continue;
        try {
          call(body, share.end - left, thread);
        } catch (...) {
          if (!failed.test_and_set()) failure = std::current_exception();
        }
        ++done;
        --left;
      }
    }
    if (done > 0 && unfinished.fetch_sub(done) == done) unfinished.notify_one();
  }

  static constexpr int kLeave = -1;

  alignas(64) std::atomic<int> loop = 0;  // changes when one begins
  const void* body = nullptr;
  void (*call)(const void*, int, int) = nullptr;
  alignas(64) std::atomic<int> unfinished = 0;
  alignas(64) std::vector<Share> shares;
  std::atomic_flag failed;
  std::exception_ptr failure;  // the first of this loop
  std::vector<std::jthread> workers;
};

ThreadPool::ThreadPool(int threads) : shared_(std::make_unique<Shared>(resolve_size(threads))) {
  threads = static_cast<int>(shared_->shares.size());
  try {
    for (int thread = 1; thread < threads; ++thread) {
      shared_->workers.emplace_back([&shared = *shared_, thread] {
        for (int seen = 0; (seen = await(shared.loop, [seen](int loop) { return loop != seen; })) != Shared::kLeave;)
          shared.work(thread);
      });
    }
  } catch (const std::system_error& error) {
    fail("only {} of {} threads could start ({}); lower --threads", size(), threads, error.what());
  }
}

ThreadPool::~ThreadPool() = default;

int ThreadPool::resolve_size(int threads) { return threads == 0 ? cores_within_quota(physical_cores()) : threads; }

int ThreadPool::size() const { return static_cast<int>(shared_->workers.size()) + 1; }

void ThreadPool::run(int tasks, const void* body, void (*call)(const void*, int, int)) {
  if (tasks <= 1 || shared_->workers.empty()) {
    for (int task = 0; task < tasks; ++task) call(body, task, 0);
    return;
  }
  shared_->body = body;
  shared_->call = call;
  shared_->unfinished = tasks;
  int begin = 0;
  for (int thread = 0; thread < size(); ++thread) {
    Shared::Share& share = shared_->shares[thread];
    share.end = begin + tasks / size() + (thread < tasks % size() ? 1 : 0);
    const int count = share.end - std::exchange(begin, share.end);
    share.unclaimed.store(count, std::memory_order_release);
  }
  shared_->loop = shared_->loop % std::numeric_limits<int>::max() + 1;
  shared_->loop.notify_all();
  shared_->work(0);
  await(shared_->unfinished, [](int left) { return left == 0; });
  if (!shared_->failure) return;
  shared_->failed.clear();
  std::rethrow_exception(std::exchange(shared_->failure, nullptr));
}

}  // namespace tidepool

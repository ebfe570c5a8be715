#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>

#include "engine/cache/prefix_cache.h"
#include "engine/schedule/scheduler.h"
#include "engine/status.h"

namespace tidepool {

// Owns the jobs: makes them of requests, hands them to the scheduler, tells their requests of their start and end, and
// keeps the account of them. Any callback may submit.
class JobLifecycle {
 public:
  JobLifecycle(Runner& runner, const Plan& plan, PrefixCache& cache, KvSpace& space, Scheduler& scheduler)
      : runner_(runner), plan_(plan), cache_(cache), space_(space), scheduler_(scheduler) {}

  void submit(Request request);
  int cached_tokens(Request request) { return cache_.cached_tokens(make_job(std::move(request))); }
  bool empty() const { return jobs_.empty(); }

  // Starts those of a step's jobs that have had none yet.
  void start(std::span<const ScheduledRows> step);
  void notice_cancellations();
  void cancel_background();
  // Ends the jobs that have a finish.
  void retire_finished();
  // Ends every job. With a reason they fail, and the device is not touched; otherwise they are cancelled.
  void abandon(const std::optional<std::string>& failure);

  void count_steps(int steps, int prefill_rows, double seconds);
  uint64_t steps() const { return totals_.steps; }
  // Its paging is as of the last job that ended, or the last call of the next.
  EngineStatus status() const;
  // Waits for the device.
  EngineStatus status_with_residency();

 private:
  Job make_job(Request request) const;
  void read_paging() { totals_.paging = runner_.read_stats(); }
  void retire(std::span<Job* const> jobs);
  void count(const Job& job);

  Runner& runner_;
  const Plan& plan_;
  PrefixCache& cache_;
  KvSpace& space_;
  Scheduler& scheduler_;

  std::map<uint64_t, Job> jobs_;  // by number
  uint64_t submitted_ = 0;
  CacheStatus lookups_;  // the hits and misses of retired jobs
  EngineTotals totals_;  // without the replies of jobs that go on
};

}  // namespace tidepool

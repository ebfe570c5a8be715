#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "engine/step/step_executor.h"

namespace tidepool {

// Decides which jobs have a sequence and room for their keys, and takes them through their steps.
class Scheduler {
 public:
  Scheduler(Runner& runner, const Plan& plan, const Tokenizer& tokenizer, Scorer* scorer);

  // The job is shared so that a caller may look at it after it has finished.
  std::shared_ptr<Job> submit(Request request);
  // One step of the model, if there is a job.
  void step();
  bool busy() const { return !running_.empty() || !waiting_.empty() || !background_.empty(); }
  // Ends every job. With a reason they fail, and the device is not touched; otherwise they are cancelled.
  void abandon(const std::optional<std::string>& failure);

  // While this is set, a job that finishes keeps its sequence until the next is submitted, and can be forced on.
  void keep_last(bool keep) { keeps_last_ = keep; }
  std::vector<float> force(Token token);

  PrefixCache& cache() { return cache_; }
  EngineStatus status(bool with_residency);
  uint64_t steps() const { return totals_.steps; }
  void update_paging() { totals_.paging = runner_.read_stats(); }

 private:
  using Queue = std::deque<std::shared_ptr<Job>>;

  void notice_cancellations();
  void admit();
  int chunks_wanted(const Job& job) const;
  bool has_room_for(const Job& job);
  void start(Job& job);
  bool make_room(std::span<const ScheduledRows> turns);
  void preempt_newest();
  void release(Job& job);
  void retire_finished();
  void report(Job& job);

  Runner& runner_;
  const Plan& plan_;
  PrefixCache cache_;
  Batcher batcher_;
  StepExecutor executor_;

  Queue running_;  // in order of admission
  Queue waiting_;
  Queue background_;
  std::vector<int> free_sequences_;
  bool keeps_last_ = false;
  std::shared_ptr<Job> last_;

  uint64_t submitted_ = 0;
  CacheStatus cache_status_;
  EngineTotals totals_;
};

}  // namespace tidepool

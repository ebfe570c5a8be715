#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/stopwatch.h"
#include "base/wakeup.h"
#include "engine/cache/cached_kv_space.h"
#include "engine/job_lifecycle.h"
#include "engine/request.h"
#include "engine/routing_profile.h"
#include "engine/scorer/scorer.h"
#include "engine/status.h"
#include "engine/step/rescorer.h"
#include "engine/step/step_executor.h"
#include "model/runner.h"
#include "plan/plan.h"
#include "text/tokenizer.h"

namespace tidepool {

// Throws if the plan cannot serve it. Any thread may ask, since it needs no weights.
void check_request(const Model& model, const Plan& plan, const Request& request);

// A loaded model that answers requests, several at a time if its plan has room, and prefills only what is new to it.
// It is for one thread; see EngineThread.
class Engine {
 public:
  using DeviceOpener = std::function<std::unique_ptr<Device>(const DeviceOptions&)>;

  Engine(Model model, Tokenizer tokenizer, const Plan& plan, const Progress& progress = {},
         const DeviceOpener& open = open_device);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  // Finishes writing to the disk cache, and saves the routing profile.
  ~Engine();

  // Throws as check_request does. Otherwise on_finish will be called, from step() or abandon().
  void submit(Request request);
  // One step of the model for the submitted requests, or a few quick ones for a lone reply; and new work for the
  // disk's threads. Returns false if it found nothing to do, as will be so until a request comes or wakeup() is
  // signalled.
  bool step();
  // Whatever works for the engine on another thread signals this when it has a result.
  const Wakeup& wakeup() const { return wakeup_; }
  bool has_requests() const { return !jobs_.empty(); }
  // Ends all requests: as cancelled, or as failed after step() has thrown, which leaves the engine unusable.
  void abandon(const std::optional<std::string>& failure = {});

  EngineStatus status() const { return jobs_.status(); }
  // Waits for the device.
  EngineStatus status_with_residency() { return jobs_.status_with_residency(); }
  // Those of its prompt that a request would now find in memory.
  int cached_tokens(const Request& request) { return jobs_.cached_tokens(request); }
  // Forgets what is cached in memory, and cancels the background requests, which would bring it back. The
  // disk has it all once the second returns, which any thread may call.
  void clear_cache();
  void await_disk();

  // A ScorerLender, if the plan has a scorer. Any thread may call this unless that parks the target.
  void with_scorer(const std::function<void(Scorer&)>& use);

  const Plan& plan() const { return plan_; }
  const Model& model() const { return runner_.model(); }
  std::string device_name() const;
  std::optional<double> read_joules() const;  // of a single device

 private:
  bool run_step();
  void release_idle_drafter();
  void unpark();
  void save_profile();

  Wakeup wakeup_;
  Plan plan_;
  Tokenizer tokenizer_;
  std::vector<std::unique_ptr<Device>> devices_;  // one for each part of the plan
  std::optional<RoutingProfile> profile_;         // if some experts are on the host
  Stopwatch since_profile_;
  uint64_t profiled_steps_ = 0;
  Runner runner_;
  std::unique_ptr<Scorer> scorer_;

  PrefixCache cache_;
  CachedKvSpace space_;
  Scheduler scheduler_;
  JobLifecycle jobs_;
  StepExecutor executor_;
  Rescorer rescorer_;

  bool parked_ = false;
  bool broken_ = false;
};

}  // namespace tidepool

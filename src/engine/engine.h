#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/stopwatch.h"
#include "engine/request.h"
#include "engine/routing_profile.h"
#include "engine/scorer/scorer.h"
#include "engine/status.h"
#include "model/runner.h"
#include "plan/planner.h"
#include "text/tokenizer.h"

namespace tidepool {

// Throws if the prompt cannot be answered under this plan. Engine::generate checks too; this needs no weights.
void check_prompt(const Model& model, const Plan& plan, std::span<const Token> prompt);

class Scheduler;

// A loaded model that answers requests, several at a time if its plan has room, and reads only what is new to it.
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

  // Steps until this request is answered. What one of its callbacks throws is thrown on.
  Reply generate(const Request& request);

  // Feeds a token as if the last generated reply had gone on with it, and returns the logits of the next. Only for
  // a plan of one sequence.
  std::vector<float> force(Token token);

  // Throws as check_prompt does. Otherwise on_finish will be called, from step() or abandon().
  void submit(Request request);
  // One step of the model for the submitted requests, or a few quick ones for a lone reply; or else a little writing to
  // the disk cache.
  void step();
  bool has_requests() const;
  bool has_unwritten() const;
  // Ends all requests: as cancelled, or as failed after step() has thrown, which leaves the engine unusable.
  void abandon(const std::optional<std::string>& failure = {});

  // With residency, this waits for the device.
  EngineStatus status(bool with_residency = false);
  // Forgets what is cached in memory.
  void clear_cache();

  // A ScorerLender, if the plan has a scorer. Any thread may call this unless that parks the target.
  void with_scorer(const std::function<void(Scorer&)>& use);

  // For later replies. At most the plan's first partial position.
  void set_budget(int budget);

  const Plan& plan() const { return plan_; }
  std::string device_name() const;
  std::optional<double> read_joules() const;  // of a single device
  Runner& runner() { return runner_; }

 private:
  void unpark();
  void save_profile();

  Plan plan_;
  Tokenizer tokenizer_;
  std::vector<std::unique_ptr<Device>> devices_;  // one for each part of the plan
  std::optional<RoutingProfile> profile_;         // if some experts are on the host
  Stopwatch since_profile_;
  uint64_t profiled_steps_ = 0;
  Runner runner_;
  std::unique_ptr<Scorer> scorer_;
  std::unique_ptr<Scheduler> scheduler_;
  bool parked_ = false;
  bool broken_ = false;
};

}  // namespace tidepool

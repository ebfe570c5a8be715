#pragma once

#include <functional>
#include <memory>

#include "engine/request.h"
#include "engine/scorer/scorer.h"
#include "engine/status.h"
#include "plan/plan.h"
#include "text/tokenizer.h"

namespace tidepool {

// An Engine that steps on a thread of its own. Any thread may call these. The requests' callbacks run
// on the engine's thread, so they must be quick; they may submit. One that throws fails its own request.
class EngineThread {
 public:
  // Returns when the weights are loaded. `progress` is called on the engine's thread.
  EngineThread(Model model, Tokenizer tokenizer, const Plan& plan, const Progress& progress = {});
  // Cancels what is left, and waits for the disk cache to be written.
  ~EngineThread();

  // Throws if the plan cannot serve it. Otherwise on_finish will be called.
  void submit(Request request);
  // Waits for the reply, in place of on_finish. Throws if it fails.
  Reply generate(Request request);

  // As of the last step. It does not wait, so a residency that is asked for may come only with a later call.
  EngineStatus status(bool with_residency = false);
  // As Engine's. It waits for the step that is under way.
  int cached_tokens(const Request& request);
  // Forgets what is cached in memory, and waits until that is done.
  void clear_cache();
  // As Engine's. If that parks the target, `use` runs on the engine's thread and all requests wait.
  void with_scorer(const std::function<void(Scorer&)>& use);

  // False once a step has failed, as when host memory runs out. All requests fail from then on.
  bool healthy() const;
  // Called once when that happens, on the engine's thread, or now if it has happened.
  void on_failure(std::function<void()> callback);
  const Plan& plan() const;
  const Model& model() const;
  const std::string& device_name() const;
  std::optional<double> read_joules() const;  // of a single device that has a meter

 private:
  struct Shared;

  std::unique_ptr<Shared> shared_;
};

}  // namespace tidepool

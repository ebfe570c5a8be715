#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "plan/planner.h"
#include "service/event.h"
#include "service/query.h"
#include "service/refusal.h"
#include "service/validation.h"

// What a protocol needs of a model, whether that runs here or on another server.
namespace tidepool::service {

// The replies to one query. Dropping it cancels them.
class EventSource {
 public:
  virtual ~EventSource() = default;

  // It may be an estimate until a choice has finished.
  virtual int prompt_tokens() const = 0;
  // Empty if nothing came in that time, or if it has ended.
  virtual std::optional<Event> next(std::chrono::milliseconds wait) = 0;
  // Any thread may call it. A next() that waits, or else the next one that would, returns at once.
  virtual void interrupt() = 0;
  // Whether every choice's last event has been taken.
  virtual bool ended() const = 0;
};

// Any number of threads may call one. It must outlive its sources.
class CompletionBackend {
 public:
  virtual ~CompletionBackend() = default;

  // Both throw Refusal.
  std::unique_ptr<EventSource> start(Query query) {
    if (!accepting_) throw Refusal(Refusal::Kind::stopping, "the server is shutting down");
    validate(query);
    return start_valid(std::move(query));
  }
  // Before any compression.
  virtual int count_tokens(const Prompt& prompt) const = 0;

  virtual const std::string& model_name() const = 0;
  // Null if the model runs elsewhere.
  virtual const Plan* plan() const = 0;

  // Refuses new queries from now on. Those that have started go on.
  void stop_accepting() { accepting_ = false; }
  bool accepting() const { return accepting_; }

 private:
  virtual std::unique_ptr<EventSource> start_valid(Query query) = 0;

  std::atomic<bool> accepting_ = true;
};

}  // namespace tidepool::service

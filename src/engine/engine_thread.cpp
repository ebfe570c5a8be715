#include "engine/engine_thread.h"

#include <chrono>
#include <future>
#include <mutex>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "engine/engine.h"

namespace tidepool {

struct EngineThread::Shared {
  // What other threads have asked for since the last step.
  struct Inbox {
    std::vector<Request> requests;
    std::vector<std::promise<void>> clearings;
    std::vector<std::packaged_task<void()>> errands;
    bool residency = false;
    bool stop = false;
  };

  template <typename Change>
  void post(const Change& change) {
    {
      const std::lock_guard lock(mutex);
      change(inbox);
    }
    wakeup.signal();
  }

  void sleep() const {
    constexpr std::chrono::microseconds kDiskPause{200};
    if (!failure && engine->has_unwritten()) return std::this_thread::sleep_for(kDiskPause);
    wakeup.wait();
  }

  Inbox take_inbox() {
    const std::lock_guard lock(mutex);
    return std::exchange(inbox, {});
  }

  // A residency stays until a newer one replaces it.
  void publish(EngineStatus next) {
    const std::lock_guard lock(mutex);
    for (RequestStatus& request : next.requests) {
      for (RequestStatus& old : status.requests) {
        if (old.number == request.number && request.residency.empty()) request.residency = std::move(old.residency);
      }
    }
    status = std::move(next);
  }

  void break_down() {
    const std::lock_guard lock(mutex);
    if (!broken.exchange(true) && on_failure) on_failure();
  }

  void serve() {
    bool busy = false;
    for (Inbox work; !work.stop;) {
      if (!std::exchange(busy, false)) sleep();
      work = take_inbox();
      for (std::packaged_task<void()>& errand : work.errands) errand();
      try {
        for (Request& request : work.requests) engine->submit(std::move(request));
        if (failure || work.stop) {
          engine->abandon(failure);
        } else {
          if (!work.clearings.empty()) engine->clear_cache();
          busy = engine->step();
        }
        publish(work.residency && !failure ? engine->status_with_residency() : engine->status());
      } catch (const std::exception& error) {
        const bool no_memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
        failure = no_memory ? "out of host memory; lower --max-ctx or free some memory" : error.what();
        log(LogLevel::error, *failure);
        break_down();
        engine->abandon(failure);
        publish(engine->status());
      }
      for (std::promise<void>& clearing : work.clearings) clearing.set_value();
      // Only now, so that whoever hears of an end finds it in the status.
      for (const auto& [callback, reply] : std::exchange(ended, {})) {
        try {
          callback(reply);
        } catch (const std::exception& error) {
          log(LogLevel::error, error.what());
        }
      }
    }
    engine.reset();
  }

  std::optional<Engine> engine;
  Wakeup wakeup;  // the engine's
  Plan plan;
  std::string device_name;
  std::optional<std::string> failure;
  std::atomic<bool> broken = false;
  std::vector<std::pair<std::function<void(const Reply&)>, Reply>> ended;

  std::mutex mutex;  // guards the next three
  Inbox inbox;
  std::function<void()> on_failure;
  EngineStatus status;
  std::thread thread;
};

// The model's devices are opened by the thread that uses them.
EngineThread::EngineThread(Model model, Tokenizer tokenizer, const Plan& plan, const Progress& progress)
    : shared_(std::make_unique<Shared>()) {
  std::promise<void> loading;
  std::future<void> loaded = loading.get_future();
  shared_->plan = plan;
  shared_->thread = std::thread([&, &shared = *shared_, done = std::move(loading)]() mutable {
    try {
      shared.engine.emplace(std::move(model), std::move(tokenizer), plan, progress);
      shared.wakeup = shared.engine->wakeup();
      shared.device_name = shared.engine->device_name();
      shared.status = shared.engine->status();
    } catch (...) {
      return done.set_exception(std::current_exception());
    }
    done.set_value();
    shared.serve();
  });
  try {
    loaded.get();
  } catch (...) {
    shared_->thread.join();
    throw;
  }
}

EngineThread::~EngineThread() {
  shared_->post([](Shared::Inbox& inbox) { inbox.stop = true; });
  shared_->thread.join();
}

void EngineThread::submit(Request request) {
  check_request(model(), plan(), request);
  if (request.on_finish) {
    request.on_finish = [&ended = shared_->ended, callback = std::move(request.on_finish)](const Reply& reply) {
      ended.emplace_back(callback, reply);
    };
  }
  shared_->post([&](Shared::Inbox& inbox) { inbox.requests.push_back(std::move(request)); });
}

Reply EngineThread::generate(Request request) {
  const auto finished = std::make_shared<std::promise<Reply>>();
  std::future<Reply> future = finished->get_future();
  request.on_finish = [finished](const Reply& reply) { finished->set_value(reply); };
  submit(std::move(request));
  Reply reply = future.get();
  if (reply.finish == Finish::failed) fail("{}", reply.failure);
  return reply;
}

EngineStatus EngineThread::status(bool with_residency) {
  if (with_residency) shared_->post([](Shared::Inbox& inbox) { inbox.residency = true; });
  const std::lock_guard lock(shared_->mutex);
  return shared_->status;
}

void EngineThread::clear_cache() {
  std::future<void> done;
  shared_->post([&](Shared::Inbox& inbox) { done = inbox.clearings.emplace_back().get_future(); });
  done.wait();
}

void EngineThread::with_scorer(const std::function<void(Scorer&)>& use) {
  const auto lend = [&] { shared_->engine->with_scorer(use); };
  if (!plan().scorer.value().parks_target) return lend();
  std::future<void> done;
  shared_->post([&](Shared::Inbox& inbox) { done = inbox.errands.emplace_back(lend).get_future(); });
  done.get();
}

void EngineThread::on_failure(std::function<void()> callback) {
  const std::lock_guard lock(shared_->mutex);
  if (shared_->broken) callback();
  shared_->on_failure = std::move(callback);
}

bool EngineThread::healthy() const { return !shared_->broken; }
const Plan& EngineThread::plan() const { return shared_->plan; }
const Model& EngineThread::model() const { return shared_->engine->model(); }
const std::string& EngineThread::device_name() const { return shared_->device_name; }
std::optional<double> EngineThread::read_joules() const { return shared_->engine->read_joules(); }

}  // namespace tidepool

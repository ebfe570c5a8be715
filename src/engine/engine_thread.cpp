#include "engine/engine_thread.h"

#include <future>
#include <list>
#include <mutex>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "engine/engine.h"

namespace tidepool {
namespace {

constexpr const char* kOutOfMemory = "out of host memory; lower --max-ctx or free some memory";

}  // namespace

struct EngineThread::Shared {
  // All that it takes to end a request. The caller's thread allocates it, so no failure on the engine's can lose an
  // end.
  struct Submission {
    Request request;
    std::function<void(const Reply&)> on_finish;
    Reply reply{.finish = Finish::failed, .failure = kOutOfMemory};
  };

  // What other threads have asked for since the last step.
  struct Inbox {
    std::list<Submission> submissions;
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

  // Runs it on the engine's thread, between two steps, and waits for that.
  void run_errand(const auto& errand) {
    std::future<void> done;
    post([&](Inbox& next) { done = next.errands.emplace_back(errand).get_future(); });
    done.get();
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

  // A request that cannot be taken in fails alone.
  void take_in(std::list<Submission>& submissions) {
    while (!submissions.empty()) {
      const auto next = submissions.begin();
      unanswered.splice(unanswered.end(), submissions, next);
      if (broken) continue;
      try {
        next->request.on_finish = [this, next](const Reply& reply) {
          ended.splice(ended.end(), unanswered, next);
          next->reply = Reply(reply);
        };
        engine->submit(std::move(next->request));
      } catch (const std::bad_alloc&) {
        ended.splice(ended.end(), unanswered, next);
      }
    }
  }

  // Returns whether there may be more to do.
  bool advance(const Inbox& work) {
    bool busy = false;
    if (work.stop) {
      engine->abandon();
    } else {
      if (!work.clearings.empty()) engine->clear_cache();
      busy = engine->step();
    }
    try {
      publish(work.residency ? engine->status_with_residency() : engine->status());
    } catch (const std::bad_alloc&) {
      return true;  // to try again
    }
    return busy;
  }

  // A step that has thrown leaves sequences half advanced, so the engine takes no other.
  void break_down(const std::exception& error) {
    failure = dynamic_cast<const std::bad_alloc*>(&error) != nullptr ? kOutOfMemory : error.what();
    log(LogLevel::error, failure);
    {
      const std::lock_guard lock(mutex);
      broken = true;
      if (on_failure) on_failure();
    }
    engine->abandon(failure);
    publish(engine->status());
  }

  void report_ends() {
    if (broken) {
      for (Submission& each : unanswered) each.reply.failure = failure;
      ended.splice(ended.end(), unanswered);
    }
    for (const Submission& each : std::exchange(ended, {})) {
      try {
        if (each.on_finish) each.on_finish(each.reply);
      } catch (const std::exception& error) {
        log(LogLevel::error, error.what());
      }
    }
  }

  void serve() {
    bool busy = false;
    for (Inbox work; !work.stop;) {
      if (!std::exchange(busy, false)) wakeup.wait();
      work = take_inbox();
      for (std::packaged_task<void()>& errand : work.errands) errand();
      take_in(work.submissions);
      try {
        busy = !broken && advance(work);
      } catch (const std::exception& error) {
        break_down(error);
      }
      for (std::promise<void>& clearing : work.clearings) clearing.set_value();
      report_ends();  // only now, so that whoever hears of an end finds it in the status
    }
    engine.reset();
  }

  std::optional<Engine> engine;
  Wakeup wakeup;  // the engine's
  Plan plan;
  std::string device_name;
  std::string failure;  // that broke it
  std::atomic<bool> broken = false;
  std::list<Submission> unanswered;
  std::list<Submission> ended;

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
  std::list<Shared::Submission> one(1);
  one.front().on_finish = std::move(request.on_finish);
  one.front().request = std::move(request);
  shared_->post([&](Shared::Inbox& inbox) { inbox.submissions.splice(inbox.submissions.end(), one); });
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

int EngineThread::cached_tokens(const Request& request) {
  int tokens = 0;
  shared_->run_errand([&] { tokens = shared_->broken ? 0 : shared_->engine->cached_tokens(request); });
  return tokens;
}

void EngineThread::clear_cache() {
  std::future<void> done;
  shared_->post([&](Shared::Inbox& inbox) { done = inbox.clearings.emplace_back().get_future(); });
  done.wait();
  shared_->engine->await_disk();
}

void EngineThread::with_scorer(const std::function<void(Scorer&)>& use) {
  const auto lend = [&] { shared_->engine->with_scorer(use); };
  if (!plan().scorer.value().parks_target) return lend();
  shared_->run_errand(lend);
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

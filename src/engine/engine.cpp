#include "engine/engine.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "format/hub/settings.h"
#include "plan/step_cost.h"

namespace tidepool {
namespace {

std::optional<RoutingProfile> open_profile(Model& model, const Plan& plan) {
  const std::filesystem::path cache = user_cache_folder();
  if (plan.limits.offload.expert_slots == 0 || !cache.is_absolute()) return {};
  const RoutingProfile profile(model, cache / "tidepool" / "routing");
  profile.read_into(model);
  return profile;
}

Runner load_runner(Model model, std::vector<std::unique_ptr<Device>>& devices, const Plan& plan,
                   const Progress& progress, const Engine::DeviceOpener& open) {
  std::vector<Runner::Placement> placements;
  for (const ModelPart& part : plan.parts)
    placements.push_back({devices.emplace_back(open(part.device)).get(), part.layers.end});
  return {std::move(model), placements, plan.limits, progress, plan.device.threads};
}

std::optional<PoolLimits> pool_limits(const Plan& plan, const Model& model) {
  const KvConfig& kv = plan.limits.kv;
  if (!kv.paged()) return {};
  return PoolLimits{.capacity = kv.pool_tokens,
                    .budgets_kept = kv.ranking == Ranking::index ? 2 : 1,  // that choice changes with every token
                    .step_cost = step_cost_in_tokens(model, plan)};
}

ScheduleLimits schedule_limits(const Plan& plan, const Model& model) {
  const KvConfig& kv = plan.limits.kv;
  return {.sequences = kv.sequences,
          .context_length = kv.context,
          .step_rows = kv.step_rows,
          .chunks = kv.index_slots(),
          .chunk_tokens = kChunkTokens,
          .stateful = model.stateful(),
          .pool = pool_limits(plan, model)};
}

}  // namespace

void check_request(const Model& model, const Plan& plan, const Request& request) {
  const KvConfig& kv = plan.limits.kv;
  const auto room = kv.context - std::ssize(request.prompt);
  if (request.prompt.empty()) fail("the prompt is empty");
  if (room <= 0)
    fail("the prompt has {} tokens and the context length is {}, the reply included", request.prompt.size(),
         kv.context);
  const auto check_token = [&](Token token) {
    if (token < 0 || token >= model.vocabulary)
      fail("the request holds token {} and the model knows only {}", token, model.vocabulary);
  };
  std::ranges::for_each(request.prompt, check_token);
  for (const auto& [index, token] : request.forced_tokens) {
    if (index < 0 || index >= room) fail("a token is forced at {}, and the reply has room for {}", index, room);
    check_token(token);
  }
  if (request.top_logprobs < 0 || request.top_logprobs > kMaxTopTokens)
    fail("the request asks for the {} likeliest tokens, and at most {} can be had", request.top_logprobs,
         kMaxTopTokens);
  const int dense_length = kv.partial() ? kv.first_partial_position() : 0;
  if (const int budget = request.budget.value_or(kv.budget());
      budget != kv.budget() && (budget < kMinBudget || budget > dense_length))
    fail("a budget of {} is not between {} and the dense length, which is {}", budget, kMinBudget, dense_length);
}

Engine::Engine(Model model, Tokenizer tokenizer, const Plan& plan, const Progress& progress, const DeviceOpener& open)
    : plan_(plan),
      tokenizer_(std::move(tokenizer)),
      profile_(open_profile(model, plan)),
      runner_(load_runner(std::move(model), devices_, plan, progress, open)),
      scorer_(plan.scorer && !plan.scorer->parks_target ? std::make_unique<Scorer>(*plan.scorer, plan.device, progress)
                                                        : nullptr),
      cache_(runner_, plan_, wakeup_),
      space_(runner_, plan_.reuse, cache_),
      scheduler_(schedule_limits(plan, runner_.model()), space_, [uptime = Stopwatch()] { return uptime.seconds(); }),
      jobs_(runner_, plan_, cache_, space_, scheduler_),
      executor_(runner_, plan_, tokenizer_, cache_, wakeup_),
      rescorer_(runner_, plan_, tokenizer_, scorer_.get(), wakeup_) {}

std::optional<double> Engine::read_joules() const {
  return devices_.size() == 1 ? devices_.front()->read_joules() : std::nullopt;
}

std::string Engine::device_name() const {
  std::string names;
  for (const auto& device : devices_) names += (names.empty() ? "" : " + ") + device->name();
  return names;
}

Engine::~Engine() {
  try {
    if (DiskCache* disk = cache_.disk(); disk != nullptr && !broken_) disk->flush();
    if (!broken_) save_profile();
  } catch (const std::exception& error) {
    log_warning("the disk cache lacks the newest text: {}", error.what());
  }
}

void Engine::with_scorer(const std::function<void(Scorer&)>& use) {
  if (scorer_) return use(*scorer_);
  if (!std::exchange(parked_, true)) runner_.free_weights();
  Scorer scorer(plan_.scorer.value(), plan_.device);
  use(scorer);
}

void Engine::unpark() {
  if (parked_) runner_.load_weights();
  parked_ = false;
}

void Engine::save_profile() {
  if (!profile_ || std::exchange(profiled_steps_, jobs_.steps()) == jobs_.steps()) return;
  profile_->write(runner_.model());
  since_profile_ = {};
}

void Engine::submit(Request request) {
  check_request(runner_.model(), plan_, request);
  jobs_.submit(std::move(request));
}

bool Engine::step() {
  constexpr double kProfileSeconds = 60;
  if (has_requests()) unpark();
  jobs_.notice_cancellations();
  for (Schedulable* job : scheduler_.jobs()) executor_.take_late_token(Job::of(*job));
  jobs_.retire_finished();
  cache_.memory().chunk_loans().collect();  // here, so that a step gets those chunks before a load does
  const bool ran = run_step();
  bool rescored = false;
  for (Schedulable* job : scheduler_.jobs()) rescored |= rescorer_.advance(Job::of(*job));
  const bool retires =
      std::ranges::any_of(scheduler_.jobs(), [](auto* job) { return Job::of(*job).finish.has_value(); });
  jobs_.retire_finished();
  if (!has_requests()) release_idle_drafter();
  DiskCache* disk = cache_.disk();
  const bool moved = disk != nullptr && !retires &&  // a reply that has ended is delivered first
                     disk->advance(/*alone=*/!ran);
  if (!has_requests() && since_profile_.seconds() > kProfileSeconds) save_profile();
  return ran || rescored || retires || moved;
}

bool Engine::run_step() {
  std::vector<ScheduledRows> step;
  try {
    step = scheduler_.schedule();
  } catch (const OutOfChunks&) {  // by then, all jobs but one have been preempted
    for (Schedulable* each : scheduler_.jobs()) {
      if (!each->running) continue;
      Job& job = Job::of(*each);
      job.finish = Finish::failed;
      job.reply.failure = "out of host memory for this context; shorten it or free some memory";
    }
  }
  if (step.empty()) return false;
  jobs_.start(step);
  const Stopwatch watch;
  const StepExecutor::Done done = executor_.run(step);
  const double seconds = watch.seconds();
  scheduler_.charge(seconds);
  jobs_.count_steps(done.steps, done.prefill_rows, seconds);
  return true;
}

void Engine::release_idle_drafter() {
  DraftModel* drafter = runner_.drafter();
  if (drafter != nullptr && plan_.draft.unloads_when_idle) drafter->unload();
}

void Engine::abandon(const std::optional<std::string>& failure) {
  broken_ |= failure.has_value();
  jobs_.abandon(failure);
}

void Engine::clear_cache() {
  jobs_.cancel_background();
  if (DiskCache* disk = cache_.disk()) disk->start_writes();
  cache_.memory().clear();
}

void Engine::await_disk() {
  if (DiskCache* disk = cache_.disk()) disk->await_writes();
}

}  // namespace tidepool

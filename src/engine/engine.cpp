#include "engine/engine.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "engine/schedule/scheduler.h"
#include "format/hub/settings.h"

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

}  // namespace

void check_prompt(const Model& model, const Plan& plan, std::span<const Token> prompt) {
  if (prompt.empty()) fail("the prompt is empty; give some text with -p or -f");
  if (const int window = plan.limits.kv.context; std::ssize(prompt) >= window) {
    const bool short_of_memory = !plan.settings.context && window < model.trained_context;
    fail("the prompt has {} tokens and the window holds {}, the reply included; shorten it, or {}", prompt.size(),
         window,
         short_of_memory ? fmt::format("allow more memory (--max-ctx {} says which is short)", prompt.size() + 1)
                         : fmt::format("raise --max-ctx (the model was trained for {})", model.trained_context));
  }
  for (const Token token : prompt) {
    if (token < 0 || token >= model.vocabulary) {
      fail("the prompt holds token {} and the model knows only {}; use the tokenizer that belongs to it", token,
           model.vocabulary);
    }
  }
}

Engine::Engine(Model model, Tokenizer tokenizer, const Plan& plan, const Progress& progress, const DeviceOpener& open)
    : plan_(plan),
      tokenizer_(std::move(tokenizer)),
      profile_(open_profile(model, plan)),
      runner_(load_runner(std::move(model), devices_, plan, progress, open)),
      scorer_(plan.scorer && !plan.scorer->parks_target ? std::make_unique<Scorer>(*plan.scorer, plan.device, progress)
                                                        : nullptr),
      scheduler_(std::make_unique<Scheduler>(runner_, plan_, tokenizer_, scorer_.get())) {}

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
    if (DiskCache* disk = scheduler_->cache().disk(); disk != nullptr && !broken_) disk->flush();
    if (!broken_) save_profile();
  } catch (const std::exception& error) {
    log_warning("the disk cache lacks the newest text: {}", error.what());
  }
}

Reply Engine::generate(const Request& request) {
  check_prompt(runner_.model(), plan_, request.prompt);
  const std::shared_ptr<Job> job = scheduler_->submit(request);
  scheduler_->keep_last(true);
  while (!job->finish) step();
  scheduler_->keep_last(false);
  if (job->error) std::rethrow_exception(job->error);
  return job->reply;
}

std::vector<float> Engine::force(Token token) {
  unpark();
  return scheduler_->force(token);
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
  if (!profile_ || std::exchange(profiled_steps_, scheduler_->steps()) == scheduler_->steps()) return;
  profile_->write(runner_.model());
  since_profile_ = {};
}

void Engine::submit(Request request) {
  check_prompt(runner_.model(), plan_, request.prompt);
  scheduler_->submit(std::move(request));
}

// An entry costs about as much as a decode step, so while requests run the disk gets one only now and then.
void Engine::step() {
  constexpr uint64_t kStepsPerEntry = 16;
  constexpr double kProfileSeconds = 60;
  if (has_requests()) unpark();
  const uint64_t steps_before = scheduler_->steps();
  scheduler_->step();
  DiskCache* disk = scheduler_->cache().disk();
  const bool due = scheduler_->steps() / kStepsPerEntry > steps_before / kStepsPerEntry;
  if (disk != nullptr && (!has_requests() || due)) disk->write_next();
  if (!has_requests() && since_profile_.seconds() > kProfileSeconds) save_profile();
}

bool Engine::has_requests() const { return scheduler_->busy(); }

bool Engine::has_unwritten() const {
  const DiskCache* disk = scheduler_->cache().disk();
  return disk != nullptr && disk->has_work();
}

void Engine::abandon(const std::optional<std::string>& failure) {
  broken_ |= failure.has_value();
  scheduler_->abandon(failure);
}

EngineStatus Engine::status(bool with_residency) {
  if (with_residency) scheduler_->update_paging();
  return scheduler_->status(with_residency);
}

void Engine::clear_cache() { scheduler_->cache().memory().clear(); }

void Engine::set_budget(int budget) {
  plan_.limits.kv.recall = plan_.recall_with_budget(budget);
  runner_.set_recall(plan_.limits.kv.recall);
}

}  // namespace tidepool

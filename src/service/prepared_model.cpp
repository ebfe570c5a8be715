#include "service/prepared_model.h"

#include <utility>

#include "base/log.h"
#include "plan/draft_plan.h"
#include "plan/tuning.h"
#include "service/plan_report.h"
#include "service/prompt_limits.h"
#include "text/text_file.h"

namespace tidepool::service {

PlannedModel plan_model(const Checkpoint& checkpoint, const Settings& settings, const Progress& progress) {
  Model model = read_model_and_drafter(checkpoint, settings, progress);
  const Resources resources = find_resources(settings);
  Plan plan = make_plan(model, settings, resources);
  if (const std::optional<Rates> rates = find_rates(model, plan))
    plan = tune(std::move(plan), model, settings, resources, *rates);
  return {.model = std::move(model), .plan = std::move(plan)};
}

PreparedModel prepare(Config config, const Progress& progress) {
  for (std::string& text : config.warm) {
    if (text.starts_with('@')) text = read_text_file(text.substr(1));
  }
  const Checkpoint checkpoint = Checkpoint::open(config.model, progress);
  auto [model, plan] = plan_model(checkpoint, config.settings, progress);
  config.options = with_defaults(std::move(config.options), checkpoint);
  const Tokenizer tokenizer(checkpoint);
  ChatRenderer renderer(checkpoint, tokenizer, config.options.chat_template_file, config.options.thinking);
  return {.config = std::move(config),
          .checkpoint = checkpoint,
          .model = std::move(model),
          .plan = std::move(plan),
          .tokenizer = tokenizer,
          .renderer = std::move(renderer)};
}

void PreparedModel::check(const Prompt& prompt) const {
  const PromptLimits limits(model, plan, config.settings);
  limits.check_text(prompt);
  limits.check_tokens(renderer.render(prompt).request.prompt);
}

void announce(const PreparedModel& prepared) {
  const Model& model = prepared.model;
  const Plan& plan = prepared.plan;
  const Settings& settings = prepared.config.settings;
  const int length = plan.limits.kv.context;
  const int trained = model.trained_context;
  if (length > trained)
    log_warning("the context length is more than the {} tokens that the model was trained for", trained);
  if (length < trained && !settings.context) {
    log_warning("memory allows a context length of {} tokens, not the model's {}; --max-ctx {} says what is short",
                length, trained, trained);
  }
  if (settings.cache.reuse.recompute != Recompute::all && model.stateful())
    log_warning(
        "this model has recurrent or sliding-window layers, so it reuses exact prefixes only; --recompute-strategy has "
        "no effect");
  for (const std::string& line : describe_plan(model, plan)) log_info("{}", line);
}

}  // namespace tidepool::service

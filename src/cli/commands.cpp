#include "cli/commands.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "cli/terminal.h"
#include "plan/draft_plan.h"

namespace tidepool::cli {

void print(const Lines& lines) {
  for (const std::string& line : lines) fmt::print("{}\n", line);
}

Progress progress_for(const Arguments& arguments) { return arguments.quiet ? Progress() : progress_bar(); }

void check_input(const Arguments& arguments) {
  if (arguments.input.raw && arguments.system) fail("--raw has no system message; leave out --system or --raw");
}

PlannedModel plan_model(const Checkpoint& checkpoint, const Settings& settings, const Progress& progress) {
  Model model = read_model_and_drafter(checkpoint, settings, progress);
  const Plan plan = make_plan(model, settings, find_resources(settings));
  return {std::move(model), plan};
}

void announce(const PlannedModel& planned) {
  const int window = planned.plan.limits.kv.context;
  const int trained = planned.model.trained_context;
  if (window > trained) log_warning("the window is longer than the {} tokens that the model was trained for", trained);
  if (window < trained && !planned.plan.settings.context) {
    log_warning("memory allows a window of {} tokens, not the model's {}; --max-ctx {} says what is short", window,
                trained, trained);
  }
  if (planned.plan.settings.cache.recompute != Recompute::all && planned.model.stateful())
    log_warning(
        "this model has recurrent or sliding-window layers, so it reuses exact prefixes only; --recompute-strategy has "
        "no effect");
  for (const std::string& line : describe_plan(planned.plan)) log_info("{}", line);
}

int inspect(const Arguments& arguments) {
  const auto [model, plan] = plan_model(Checkpoint::open(arguments.model, progress_for(arguments)), arguments.settings);
  if (arguments.json) {
    print({inspect_json(model, plan)});
  } else {
    print(describe_model(model));
    print(describe_plan(plan));
  }
  return 0;
}

int tokenize(const Arguments& arguments) {
  const std::string text = read_input(arguments.input);
  if (text.empty() && !arguments.input.text) fail("there is nothing to tokenize; give some text with -p or -f");
  const Tokenizer tokenizer(Checkpoint::open(arguments.model, progress_for(arguments)));
  const std::vector<Token> tokens = tokenizer.encode(text, arguments.input.raw ? Specials::parse : Specials::as_text);
  print({arguments.json ? tokens_json(tokens) : fmt::format("{}", fmt::join(tokens, " "))});
  return 0;
}

}  // namespace tidepool::cli

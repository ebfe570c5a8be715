#include <filesystem>
#include <fstream>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/plot.h"

namespace tidepool::cli {
namespace {

// Real prose that every Debian and Ubuntu machine has.
std::vector<std::string> default_texts() {
  std::vector<std::string> paths;
  for (const char* name : {"GPL-3", "GFDL-1.3", "MPL-2.0", "LGPL-2.1", "Apache-2.0", "Artistic", "CC0-1.0"}) {
    const std::string path = fmt::format("/usr/share/common-licenses/{}", name);
    if (std::filesystem::exists(path)) paths.push_back(path);
  }
  if (paths.empty()) fail("this machine has no default text to evaluate on; give a long one with -f");
  return paths;
}

void write_plot(const std::string& path, std::string_view contents, std::ios::openmode mode) {
  std::ofstream file(path, mode);
  if (!(file << contents << std::flush)) fail("cannot write the plot to {}; choose another place with --plot", path);
}

}  // namespace

int evaluate(const Arguments& arguments) {
  const std::string text = read_input({arguments.input.files.empty() ? default_texts() : arguments.input.files});
  const Progress progress = progress_for(arguments);
  const Checkpoint checkpoint = Checkpoint::open(arguments.model, progress);
  const int window = plan_model(checkpoint, arguments.settings).plan.limits.kv.context;
  const PlannedModel planned = plan_model(checkpoint, eval::with_room_to_move(arguments.settings, window));
  // A bad path should show before the long run, and an old plot should outlive a failed one.
  if (arguments.plot) write_plot(*arguments.plot, "", std::ios::app);
  eval::Options options = arguments.evaluation;
  options.sweep_budgets = arguments.plot.has_value();
  for (const std::string& flags : arguments.comparisons)
    options.alternatives.push_back({flags, parse_settings(flags, arguments.settings)});
  options = eval::with_defaults(options, planned.plan);
  announce(planned);

  const eval::Result result = eval::evaluate(checkpoint, planned.plan, options, text, progress);
  print(arguments.json ? Lines{evaluation_json(result)} : describe_evaluation(result));
  if (arguments.plot) write_plot(*arguments.plot, plot_evaluation(result), std::ios::trunc);
  return 0;
}

}  // namespace tidepool::cli

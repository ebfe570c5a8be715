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
  const eval::Texts texts{
      .prose = read_input({arguments.input.files.empty() ? default_texts() : arguments.input.files}),
      .code = arguments.code_files.empty() ? "" : read_input({arguments.code_files})};
  const Progress progress = progress_for(arguments);
  service::Config config = arguments;
  const Checkpoint checkpoint = Checkpoint::open(config.model, progress);
  const int context_length = service::plan_model(checkpoint, config.settings, progress).plan.limits.kv.context;
  config.settings = eval::with_room_to_move(config.settings, context_length);
  service::PreparedModel prepared = service::prepare(std::move(config), progress);
  // A bad path should show before the long run, and an old plot should outlive a failed one.
  if (arguments.plot) write_plot(*arguments.plot, "", std::ios::app);
  eval::Options options = arguments.evaluation;
  options.sweep_budgets = arguments.plot.has_value();
  for (const std::string& flags : arguments.comparisons)
    options.alternatives.push_back({flags, parse_settings(flags, arguments.settings)});
  options = eval::with_defaults(options, prepared);
  service::announce(prepared);

  const eval::Result result = eval::evaluate(std::move(prepared), options, texts, progress);
  print(arguments.json ? Lines{evaluation_json(result)} : describe_evaluation(result));
  if (arguments.plot) write_plot(*arguments.plot, plot_evaluation(result), std::ios::trunc);
  return 0;
}

}  // namespace tidepool::cli

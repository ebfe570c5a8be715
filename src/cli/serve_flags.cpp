#include "cli/arguments.h"
#include "cli/flags.h"

namespace tidepool::cli {

void add_serving(CLI::App& command, Serving& serving) {
  Flags(command, "Server").text("--model-name", serving.service.model_name, "The name that clients see");
}

}  // namespace tidepool::cli

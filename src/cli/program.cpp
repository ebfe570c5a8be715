#include "cli/program.h"

#include <unistd.h>

#include <cstdio>
#include <exception>

#include "base/error.h"
#include "base/last_resort.h"
#include "base/log.h"
#include "base/standard_streams.h"
#include "cli/commands.h"

namespace tidepool::cli {
namespace {

int dispatch(const Arguments& arguments) {
  switch (arguments.command) {
    case Command::run:
      return run(arguments);
    case Command::inspect:
      return inspect(arguments);
    case Command::tokenize:
      return tokenize(arguments);
    case Command::compress:
      return compress(arguments);
    case Command::bench:
      return bench(arguments);
    case Command::eval:
      return evaluate(arguments);
    case Command::serve:
      return serve(arguments);
    case Command::launch:
      return launch(arguments);
    case Command::cache:
      return cache(arguments);
    case Command::doctor:
      return examine(arguments);
  }
  return 1;
}

}  // namespace

int run_program(std::vector<std::string> words) {
  fill_closed_standard_streams();
  exit_on_uncaught_exception();
  std::vector<std::string> environment;
  for (char** entry = environ; *entry != nullptr; ++entry) environment.emplace_back(*entry);
  try {
    std::optional<Arguments> arguments = parse_arguments(std::move(words), environment);
    if (!arguments) return 0;
    const Command command = arguments->command;
    if (serves(command)) never_wait_for_standard_error();
    if (command == Command::run || command == Command::tokenize || command == Command::compress)
      add_redirected_input(arguments->input);
    if (arguments->quiet) set_log_threshold(LogLevel::warning);
    const int status = dispatch(*arguments);
    if (!serves(command) && (std::fflush(stdout) != 0 || std::ferror(stdout) != 0))
      fail("cannot write the result; check where standard output goes");
    return status;
  } catch (const std::exception&) {
    log_current_exception();
  }
  return 1;
}

}  // namespace tidepool::cli

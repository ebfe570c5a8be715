#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/input.h"
#include "cli/serving.h"
#include "eval/benchmark.h"
#include "eval/evaluation.h"
#include "service/config.h"
#include "service/flags/flag_table.h"

namespace tidepool::cli {

enum class Command : uint8_t { run, inspect, tokenize, bench, eval, serve, cache, compress, launch, doctor };

constexpr bool serves(Command command) { return command == Command::serve || command == Command::launch; }

// The model's config, and what the command is to do with it.
struct Arguments : service::Config {
  Command command = Command::run;
  bool json = false;

  Input input;
  std::optional<std::string> system;
  std::optional<int> max_tokens;

  BenchmarkRequest benchmark;
  eval::Options evaluation;
  std::optional<std::string> plot;
  std::vector<std::string> code_files;
  std::vector<std::string> comparisons;
  Serving serving;
  std::string cache_action;
  std::string agent;                     // to launch
  std::vector<std::string> agent_words;  // its own arguments
};

void add_evaluation_flags(service::FlagTable& table, Arguments& arguments);
// Those of `serve` that a library has no use for.
void add_server_flags(service::FlagTable& table, Serving& serving);

// With the back ends of this build.
std::string describe_version();

// These settings, changed by a line of flags.
Settings parse_settings(const std::string& flags, Settings settings);

// `words` leaves out the program's name. Returns nothing after printing help, the version or a completion script, and
// throws Error on a mistake. `serve` and `launch` also read the entries NAME=VALUE of `environment`.
std::optional<Arguments> parse_arguments(std::vector<std::string> words, std::span<const std::string> environment = {});

}  // namespace tidepool::cli

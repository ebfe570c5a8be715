#include "cli/arguments.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <random>

#include "base/error.h"
#include "cli/flags.h"

namespace tidepool::cli {
namespace {

constexpr int kServedAtOnce = 4;

void add_input(CLI::App& command, Input& input) {
  Flags(command, "Input").text("-p,--prompt", input.text, "Text, which comes after the files");
  Flags(command, "Input")
      .list("-f,--file", input.files, "FILE", "A text file, or - for standard input; may be repeated");
  Flags(command, "Input").toggle("--raw", input.raw, "No chat template, and special tokens may be spelled out");
}

void add_reply(CLI::App& command, Arguments& arguments) {
  Flags flags(command, "Reply");
  flags.text("--system", arguments.system, "The system message");
  flags.tokens("--max-tokens", arguments.max_tokens, 0, "Longest reply (default: until the window is full)");
  flags.on_off("--thinking", arguments.thinking, "For models that can reason first (default: their own)");
}

void add_benchmark(CLI::App& command, BenchmarkRequest& request) {
  Flags flags(command, "Benchmark");
  flags.parsed("--depth", request.depths, "N[,N...]", "Tokens of context before the timing starts (default 0)",
               "numbers of tokens, such as 0,64K", parse_token_set);
  flags.tokens("--prompt", request.prompt_tokens, 0, "Prompt tokens to time (default 512)");
  flags.tokens("--decode", request.decode_tokens, 0, "Decode steps to time (default 128)");
  flags.number("--repetitions", request.repetitions, 1, 1000, "Runs of each (default 3)");
}

}  // namespace

void Flags::custom(const std::string& names, const std::string& type, const std::string& help,
                   const std::string& expected, const std::function<bool(const std::string&)>& store) {
  const std::string flag = names.substr(0, names.find(','));
  const auto parse = [=](const std::string& value) {
    if (!store(value)) fail("{} cannot be '{}'; it takes {}", flag, value, expected);
  };
  command_.add_option_function<std::string>(names, parse, help)->type_name(type)->group(heading_)->take_last();
}

void Flags::list(const std::string& names, std::vector<std::string>& target, const std::string& type,
                 const std::string& help) {
  command_.add_option(names, target, help)->type_name(type)->allow_extra_args(false)->group(heading_);
}

void Flags::toggle(const std::string& names, bool& target, const std::string& help) {
  command_.add_flag(names, target, help)->group(heading_);
}

bool Flags::given(const std::string& name) const { return command_.count(name) > 0; }

Settings parse_settings(const std::string& flags, Settings settings) {
  CLI::App app;
  app.set_help_flag();
  add_settings(app, settings);
  try {
    app.parse(flags);
  } catch (const CLI::ParseError& error) {
    fail("{}; --compare takes flags of the device, memory, keys and values", error.what());
  }
  return settings;
}

std::optional<Arguments> parse_arguments(std::vector<std::string> words) {
  Arguments arguments;
  arguments.sampling.seed = std::random_device()();
  CLI::App app("Runs a language model over a long context from a small pool of GPU memory.", "tidepool");
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(36);
  const auto add_command = [&](Command which, const std::string& name, const std::string& help) -> CLI::App& {
    CLI::App& command = *app.add_subcommand(name, help);
    command.callback([&arguments, which] { arguments.command = which; });
    command.add_option("MODEL", arguments.model, "A GGUF file, a Hugging Face folder, or a hub name org/name[:QUANT]")
        ->required();
    command.add_flag("--json", arguments.json, "Print one JSON object");
    command.add_flag("-q,--quiet", arguments.quiet, "No progress, plan or summary");
    return command;
  };

  CLI::App& run = add_command(Command::run, "run", "Answer once, or chat if there is no prompt");
  add_input(run, arguments.input);
  add_reply(run, arguments);
  add_sampling(run, arguments.sampling);
  add_settings(run, arguments.settings);
  add_settings(add_command(Command::inspect, "inspect", "Show a model's shape and memory plan without loading it"),
               arguments.settings);
  add_input(add_command(Command::tokenize, "tokenize", "Print the token ids of a text"), arguments.input);
  CLI::App& compress = add_command(Command::compress, "compress", "Print what the model would read of a long prompt");
  add_input(compress, arguments.input);
  Flags(compress, "Input").text("--system", arguments.system, "The system message");
  add_settings(compress, arguments.settings);
  CLI::App& bench = add_command(Command::bench, "bench", "Measure speed after some tokens of context");
  add_benchmark(bench, arguments.benchmark);
  Flags real_text(bench,
                  "Real text: the reply with and without --draft, or the first token with and without approximation");
  real_text.list("-f,--file", arguments.input.files, "FILE", "The prompt, in place of random tokens");
  real_text.toggle("--raw", arguments.input.raw, "Skip the chat template");
  add_sampling(bench, arguments.sampling);
  add_settings(bench, arguments.settings);
  CLI::App& evaluate =
      add_command(Command::eval, "eval", "Measure what these settings cost in quality against full attention");
  add_evaluation(evaluate, arguments);
  add_settings(evaluate, arguments.settings);
  CLI::App& serve = add_command(Command::serve, "serve", "Serve the OpenAI and Anthropic APIs over HTTP");
  add_serving(serve, arguments.serving);
  add_sampling(serve, arguments.serving.service.sampling);
  add_settings(serve, arguments.settings);

  CLI::App& cache = *app.add_subcommand("cache", "List, verify or clear a --kv-cache-dir");
  cache.callback([&arguments] { arguments.command = Command::cache; });
  cache.add_option("ACTION", arguments.cache_action, "list, verify or clear")->required();
  cache.add_option("FOLDER,--kv-cache-dir", arguments.settings.cache.folder, "The cache's folder")->required();
  cache.add_flag("--json", arguments.json, "Print one JSON object");

  try {
    std::reverse(words.begin(), words.end());  // as CLI11 takes them
    app.parse(words);
  } catch (const CLI::Success& help) {
    app.exit(help);
    return {};
  } catch (const CLI::ParseError& error) {
    fail("{}; see tidepool {}--help", error.what(),
         app.get_subcommands().empty() ? "" : app.get_subcommands().front()->get_name() + " ");
  }
  if (app.get_subcommands().empty())
    fail("no command given; use run, serve, inspect, tokenize, compress, bench, eval or cache, or see tidepool --help");
  if (arguments.command == Command::compress && compress.count("--prefill-compression") == 0)
    arguments.settings.compression.mode = Compression::always;
  if (arguments.command == Command::serve) {
    arguments.settings.default_parallel = kServedAtOnce;
    if (serve.count("--seed") > 0) arguments.serving.service.seed = arguments.serving.service.sampling.seed;
  }
  return arguments;
}

}  // namespace tidepool::cli

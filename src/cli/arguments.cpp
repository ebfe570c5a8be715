#include "cli/arguments.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <map>
#include <random>

#include "base/error.h"
#include "cli/compat/foreign_flags.h"
#include "cli/completion.h"
#include "cli/flags.h"

namespace tidepool::cli {
namespace {

constexpr int kServedAtOnce = 4;

void add_input(CLI::App& command, Input& input) {
  Flags(command, "Input").text("-p,--prompt", input.text, "Text, which comes after the files and whatever is piped in");
  Flags(command, "Input")
      .list("-f,--file", input.files, "FILE", "A text file, or - for standard input; may be repeated");
  Flags(command, "Input").toggle("--raw", input.raw, "No chat template, and special tokens may be spelled out");
}

void add_reply(CLI::App& command, Arguments& arguments) {
  Flags flags(command, "Reply");
  flags.text("--system", arguments.system, "The system message");
  flags.tokens("--max-tokens", arguments.max_tokens, 0, "Longest reply (default: until the context is full)");
  flags.on_off("--thinking", arguments.options.thinking, "For models that can reason first (default: their own)");
  flags.text("--chat-template-file", arguments.options.chat_template_file,
             "A Jinja template to use in place of the model's");
}

void add_benchmark(CLI::App& command, BenchmarkRequest& request) {
  Flags flags(command, "Benchmark");
  flags.parsed("--depth", request.depths, "N[,N...]", "Tokens of context before the timing starts (default 0)",
               "numbers of tokens, such as 0,64K", parse_token_set);
  flags.tokens("--prompt", request.prompt_tokens, 0, "Prompt tokens to time (default 512)");
  flags.tokens("--decode", request.decode_tokens, 0, "Decode steps to time (default 128)");
  flags.number("--repetitions", request.repetitions, 1, 1000, "Runs of each (default 3)");
}

std::vector<CommandWords> words_of_commands(const CLI::App& app) {
  const std::map<std::string, std::vector<std::string>> choices = {{"cache", {"list", "verify", "clear"}},
                                                                   {"launch", {"claude", "codex", "opencode"}},
                                                                   {"completion", {"bash", "zsh", "fish"}}};
  std::vector<CommandWords> all;
  for (const CLI::App* command : app.get_subcommands({})) {
    CommandWords& own = all.emplace_back(CommandWords{command->get_name()});
    if (choices.contains(own.name)) own.words = choices.at(own.name);
    for (const CLI::Option* option : command->get_options()) {
      for (const std::string& name : option->get_lnames()) own.words.push_back("--" + name);
    }
  }
  return all;
}

// Leaves in `words` only what CLI11 is to read.
void prepare_for_serving(const CLI::App& serve, std::vector<std::string>& words,
                         std::span<const std::string> environment, Arguments& arguments) {
  if (const auto own = std::ranges::find(words, "--"); words.front() == "launch" && own != words.end()) {
    arguments.agent_words.assign(own + 1, words.end());
    words.erase(own, words.end());
  }
  Translation translation = translate_foreign(std::span(words).subspan(1), environment, [&](const std::string& name) {
    const CLI::Option* option = name.starts_with('-') ? serve.get_option_no_throw(name) : nullptr;
    return option != nullptr && option->get_items_expected_max() > 0;
  });
  words.resize(1);
  words.insert(words.end(), translation.words.begin(), translation.words.end());
  arguments.notes = std::move(translation.notes);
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

std::optional<Arguments> parse_arguments(std::vector<std::string> words, std::span<const std::string> environment) {
  Arguments arguments;
  CLI::App app("Runs a language model over a long context from a small pool of GPU memory.", "tidepool");
  app.set_version_flag("--version", fmt::format("tidepool {} ({})", TIDEPOOL_VERSION,
                                                has_cuda_back_end() ? "CUDA and CPU" : "CPU only"));
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(36);
  const auto add_command = [&](Command which, const std::string& name, const std::string& help) -> CLI::App& {
    CLI::App& command = *app.add_subcommand(name, help);
    command.callback([&arguments, which] { arguments.command = which; });
    if (which == Command::launch) command.add_option("AGENT", arguments.agent, "claude, codex or opencode")->required();
    command.add_option("MODEL", arguments.model, "A GGUF file, a Hugging Face folder, or a hub name org/name[:QUANT]")
        ->required();
    command.add_flag("--json", arguments.json, "Print one JSON object");
    command.add_flag("-q,--quiet", arguments.quiet, "No progress, plan or summary");
    return command;
  };

  CLI::App& run = add_command(Command::run, "run", "Answer once, or chat if there is no prompt");
  add_input(run, arguments.input);
  add_reply(run, arguments);
  add_sampling(run, arguments.options);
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
  add_sampling(bench, arguments.options);
  add_settings(bench, arguments.settings);
  CLI::App& evaluate =
      add_command(Command::eval, "eval", "Measure what these settings cost in quality against full attention");
  add_evaluation(evaluate, arguments);
  add_settings(evaluate, arguments.settings);
  CLI::App& serve = add_command(Command::serve, "serve", "Serve the OpenAI and Anthropic APIs over HTTP");
  CLI::App& launch =
      add_command(Command::launch, "launch", "Serve a model to a coding agent, and start that with what follows --");
  for (CLI::App* command : {&serve, &launch}) {
    add_serving(*command, arguments);
    add_sampling(*command, arguments.options);
    add_settings(*command, arguments.settings);
  }
  serve.footer("The flags of dflash_server, kvboost-server and llama-server are understood too.");

  CLI::App& cache = *app.add_subcommand("cache", "List, verify or clear a --kv-cache-dir");
  cache.callback([&arguments] { arguments.command = Command::cache; });
  cache.add_option("ACTION", arguments.cache_action, "list, verify or clear")->required();
  cache.add_option("FOLDER,--kv-cache-dir", arguments.settings.cache.folder, "The cache's folder")->required();
  cache.add_flag("--json", arguments.json, "Print one JSON object");

  std::string shell;
  CLI::App& completion = *app.add_subcommand("completion", "Print a script that completes commands and flags");
  completion.add_option("SHELL", shell, "bash, zsh or fish")->required();

  const bool serves = !words.empty() && (words.front() == "serve" || words.front() == "launch");
  if (serves) prepare_for_serving(serve, words, environment, arguments);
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
    fail(
        "no command given; use run, serve, launch, inspect, tokenize, compress, bench, eval or cache, or see tidepool "
        "--help");
  if (completion.parsed()) {
    fmt::print("{}", completion_script(shell, words_of_commands(app)));
    return {};
  }
  if (launch.parsed() && launch.count("--port") == 0) arguments.serving.http.port = 0;
  if (arguments.command == Command::compress && compress.count("--prefill-compression") == 0)
    arguments.settings.compression.mode = Compression::always;
  if (serves) arguments.settings.default_parallel = kServedAtOnce;
  // Only a server ends the reasoning early, to leave room for an answer.
  if (!serves) arguments.options.reserve_tokens = 0;
  arguments.sampling = arguments.options.sampling;
  arguments.sampling.seed = arguments.options.seed.value_or(std::random_device()());
  return arguments;
}

}  // namespace tidepool::cli

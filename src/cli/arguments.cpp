#include "cli/arguments.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/log.h"
#include "cli/completion.h"
#include "service/compat/foreign_flags.h"
#include "service/flags/config_flags.h"
#include "service/flags/flags.h"

// CLI11 sorts the words of a command line and prints the help. What a flag means is in its table.
namespace tidepool::cli {
namespace {

using service::Flag;
using service::Flags;
using service::FlagTable;
using service::GivenFlag;

void declare_flags(const FlagTable& table, CLI::App& command) {
  for (const Flag& flag : table.flags()) {
    const std::string names = fmt::format("{}", fmt::join(flag.names, ","));
    CLI::Option* option = flag.kind == Flag::Kind::toggle
                              ? command.add_flag(names, flag.help)
                              : command.add_option(names, CLI::callback_t(), flag.help)->type_name(flag.value_name);
    option->group(flag.heading)->take_all();
  }
}

void apply_flags(const CLI::App& command, FlagTable& table) {
  std::vector<GivenFlag> given;
  for (const Flag& flag : table.flags()) {
    const std::string& name = flag.names.front();
    for (const std::string& value : command.get_option(name)->results()) given.push_back({name, value});
  }
  table.apply(given);
}

void add_input_flags(FlagTable& table, Input& input) {
  Flags(table, "Input").text("-p,--prompt", input.text, "Text, which comes after the files and whatever is piped in");
  Flags(table, "Input").list("-f,--file", input.files, "FILE", "A text file, or - for standard input; may be repeated");
  Flags(table, "Input").toggle("--raw", input.raw, "No chat template, and special tokens may be spelled out");
}

void add_reply_flags(FlagTable& table, Arguments& arguments) {
  Flags flags(table, "Reply");
  flags.text("--system", arguments.system, "The system message");
  flags.tokens("--max-tokens", arguments.max_tokens, 0, "Longest reply (default: until the context is full)");
  flags.on_off("--thinking", arguments.options.thinking, "For models that can reason first (default: their own)");
  flags.text("--chat-template-file", arguments.options.chat_template_file,
             "A Jinja template to use in place of the model's");
}

void add_benchmark_flags(FlagTable& table, BenchmarkRequest& request) {
  Flags flags(table, "Benchmark");
  flags.parsed("--depth", request.depths, "N[,N...]", "Tokens of context before the timing starts (default 0)",
               "numbers of tokens, such as 0,64K", service::parse_token_set);
  flags.tokens("--prompt", request.prompt_tokens, 0, "Prompt tokens to time (default 512)");
  flags.tokens("--decode", request.decode_tokens, 0, "Decode steps to time (default 128)");
  flags.number("--repetitions", request.repetitions, service::Range{1, 1000}, "Runs of each (default 3)");
}

void add_real_text_flags(FlagTable& table, Input& input) {
  Flags flags(table,
              "Real text: the reply with and without --draft, or the first token with and without approximation");
  flags.list("-f,--file", input.files, "FILE", "The prompt, in place of random tokens");
  flags.toggle("--raw", input.raw, "Skip the chat template");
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

// Each command that takes a MODEL.
struct ModelCommand {
  Command command;
  const char* name;
  const char* help;
};

constexpr std::array kModelCommands = {
    ModelCommand{Command::run, "run", "Answer once, or chat if there is no prompt"},
    ModelCommand{Command::inspect, "inspect", "Show a model's shape and memory plan without loading it"},
    ModelCommand{Command::tokenize, "tokenize", "Print the token ids of a text"},
    ModelCommand{Command::compress, "compress", "Print what compression keeps of a long prompt"},
    ModelCommand{Command::bench, "bench", "Measure speed after some tokens of context"},
    ModelCommand{Command::eval, "eval", "Measure what these settings cost in quality against full attention"},
    ModelCommand{Command::serve, "serve", "Serve the OpenAI and Anthropic APIs over HTTP"},
    ModelCommand{Command::launch, "launch", "Serve a model to a coding agent, and start that with what follows --"}};

void add_flags_of(Command command, FlagTable& table, Arguments& arguments) {
  Flags(table, "Options").toggle("--json", arguments.json, "Print one JSON object");
  service::add_quiet_flag(table, arguments);
  switch (command) {
    case Command::serve:
    case Command::launch:
      add_server_flags(table, arguments.serving);
      return service::add_serving_flags(table, arguments);
    case Command::doctor:
      return service::add_device_flags(table, arguments.settings);
    case Command::tokenize:
      return add_input_flags(table, arguments.input);
    case Command::run:
      add_input_flags(table, arguments.input);
      add_reply_flags(table, arguments);
      service::add_sampling_flags(table, arguments.options);
      break;
    case Command::compress:
      add_input_flags(table, arguments.input);
      Flags(table, "Input").text("--system", arguments.system, "The system message");
      break;
    case Command::bench:
      add_benchmark_flags(table, arguments.benchmark);
      add_real_text_flags(table, arguments.input);
      service::add_sampling_flags(table, arguments.options);
      break;
    case Command::eval:
      add_evaluation_flags(table, arguments);
      break;
    case Command::inspect:
    case Command::cache:
      break;
  }
  service::add_settings_flags(table, arguments.settings);
}

// The defaults in which a command differs from the others.
void set_command_defaults(const FlagTable& table, Arguments& arguments) {
  const Command command = arguments.command;
  if (command == Command::launch && !table.applied("--port")) arguments.serving.http.port = 0;
  if (command == Command::compress && !table.applied("--prefill-compression"))
    arguments.settings.compression.mode = Compression::always;
  if (serves(command) || command == Command::inspect) arguments.settings.default_parallel = service::kServedAtOnce;
  // Only a server ends the reasoning early, to leave room for an answer.
  if (!serves(command)) arguments.options.reserve_tokens = 0;
}

// Leaves in `words`, which begin with the command, only our own flags. Returns the notes on the others.
std::vector<std::string> translate_foreign_flags(const FlagTable& own, std::vector<std::string>& words,
                                                 std::span<const std::string> environment) {
  const auto end = std::ranges::find(words, "--");
  std::vector<std::string> ours = {words.front()};
  compat::Translation translation = compat::for_command({words.begin() + 1, end}, environment, own);
  for (const auto& [name, value] : translation.flags) {
    if (value && !value->empty()) {
      ours.push_back(name + "=" + *value);
    } else {
      ours.push_back(name);
      if (value) ours.emplace_back();  // after "--flag=", CLI11 would take the next word for the value
    }
  }
  ours.insert(ours.end(), end, words.end());
  words = std::move(ours);
  return std::move(translation.notes);
}

}  // namespace

std::string describe_version() {
  std::string backends;
  for (const Backend* each : Backend::all())
    backends += fmt::format("{}{}", backends.empty() ? "" : ", ", each->traits().name);
  return fmt::format("tidepool {} ({})", TIDEPOOL_VERSION, backends);
}

Settings parse_settings(const std::string& flags, Settings settings) {
  FlagTable table;
  service::add_settings_flags(table, settings);
  CLI::App app;
  app.set_help_flag();
  declare_flags(table, app);
  try {
    app.parse(flags);
  } catch (const CLI::ParseError& error) {
    fail("{}; --compare takes flags of the device, memory, keys and values", error.what());
  }
  apply_flags(app, table);
  return settings;
}

std::optional<Arguments> parse_arguments(std::vector<std::string> words, std::span<const std::string> environment) {
  Arguments arguments;
  CLI::App app("Runs a language model over a long context from a small pool of GPU memory.", "tidepool");
  app.set_version_flag("--version", describe_version());
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(36);

  std::map<Command, FlagTable> tables;
  for (const auto& [which, name, help] : kModelCommands) {
    CLI::App& command = *app.add_subcommand(name, help);
    command.callback([&arguments, chosen = which] { arguments.command = chosen; });
    if (which == Command::launch) command.add_option("AGENT", arguments.agent, "claude, codex or opencode")->required();
    command.add_option("MODEL", arguments.model, "A GGUF file, a Hugging Face folder, or a hub name org/name[:QUANT]")
        ->required();
    add_flags_of(which, tables[which], arguments);
    declare_flags(tables[which], command);
  }
  app.get_subcommand("serve")->footer(
      "The flags of dflash_server, kvboost-server and llama-server are understood too.");

  CLI::App& cache = *app.add_subcommand("cache", "List, verify or clear a --kv-cache-dir");
  cache.callback([&arguments] { arguments.command = Command::cache; });
  cache.add_option("ACTION", arguments.cache_action, "list, verify or clear")->required();
  cache.add_option("FOLDER,--kv-cache-dir", arguments.settings.cache.folder, "The cache's folder")->required();
  cache.add_flag("--json", arguments.json, "Print one JSON object");

  CLI::App& doctor = *app.add_subcommand("doctor", "Check a device's kernels, and measure its memory and products");
  doctor.callback([&arguments] { arguments.command = Command::doctor; });
  add_flags_of(Command::doctor, tables[Command::doctor], arguments);
  declare_flags(tables[Command::doctor], doctor);

  std::string shell;
  CLI::App& completion = *app.add_subcommand("completion", "Print a script that completes commands and flags");
  completion.add_option("SHELL", shell, "bash, zsh or fish")->required();

  const std::string first = words.empty() ? "" : words.front();
  if (const auto own = std::ranges::find(words, "--"); first == "launch" && own != words.end()) {
    arguments.agent_words.assign(own + 1, words.end());
    words.erase(own, words.end());
  }
  std::vector<std::string> notes;
  if (first == "serve" || first == "launch")
    notes = translate_foreign_flags(tables[Command::serve], words, environment);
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
        "no command given; use run, serve, launch, inspect, tokenize, compress, bench, eval, cache or doctor, or see "
        "tidepool --help");
  if (completion.parsed()) {
    fmt::print("{}", completion_script(shell, words_of_commands(app)));
    return {};
  }
  FlagTable& table = tables[arguments.command];
  apply_flags(*app.get_subcommands().front(), table);
  set_command_defaults(table, arguments);
  for (const std::string& note : notes) log_warning("{}", note);
  return arguments;
}

}  // namespace tidepool::cli

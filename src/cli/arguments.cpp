#include "cli/arguments.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <charconv>
#include <functional>
#include <limits>
#include <random>
#include <set>

#include "base/error.h"
#include "base/memory_size.h"

namespace tidepool::cli {
namespace {

constexpr int kMaxTokens = 1 << 24;

template <typename T>
std::optional<T> parse_number(std::string_view text, T low, T high) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const bool valid = error == std::errc() && end == text.data() + text.size() && value >= low && value <= high;
  return valid ? std::optional(value) : std::nullopt;
}

// 4096, or 4K.
std::optional<int> parse_tokens(std::string_view text, int low) {
  const int unit = text.ends_with('K') || text.ends_with('k') ? 1024 : 1;
  const std::optional<int> count = parse_number(text.substr(0, text.size() - (unit > 1 ? 1 : 0)), 0, kMaxTokens / unit);
  return count && *count * unit >= low ? std::optional(*count * unit) : std::nullopt;
}

template <typename Enum>
std::optional<Enum> parse_choice(std::string_view text, std::span<const std::string_view> names) {
  const auto found = std::find(names.begin(), names.end(), text);
  return found == names.end() ? std::nullopt : std::optional(static_cast<Enum>(found - names.begin()));
}

std::string listed(std::span<const std::string_view> names) {
  std::string list;
  for (const std::string_view name : names) list += fmt::format("{}{}", list.empty() ? "" : ", ", name);
  return list;
}

// Items between commas, sorted and without repeats.
template <typename T, typename Parse>
std::optional<std::vector<T>> parse_set(std::string_view text, const Parse& parse) {
  std::set<T> items;
  for (size_t begin = 0; begin <= text.size();) {
    const size_t end = std::min(text.find(',', begin), text.size());
    const std::optional<T> item = parse(text.substr(begin, end - begin));
    if (!item) return {};
    items.insert(*item);
    begin = end + 1;
  }
  return std::vector(items.begin(), items.end());
}

std::optional<std::vector<int>> parse_token_set(std::string_view text) {
  return parse_set<int>(text, [](std::string_view item) { return parse_tokens(item, 0); });
}

// Declares flags under one heading of a command's help. All complain in the same words: what they got, what they take.
class Flags {
 public:
  Flags(CLI::App& command, std::string heading) : command_(command), heading_(std::move(heading)) {}

  void custom(const std::string& names, const std::string& type, const std::string& help, const std::string& expected,
              const std::function<bool(const std::string&)>& store) {
    const std::string flag = names.substr(0, names.find(','));
    const auto parse = [=](const std::string& value) {
      if (!store(value)) fail("{} cannot be '{}'; it takes {}", flag, value, expected);
    };
    command_.add_option_function<std::string>(names, parse, help)->type_name(type)->group(heading_)->take_last();
  }

  template <typename Target, typename Parse>
  void parsed(const std::string& names, Target& target, const std::string& type, const std::string& help,
              const std::string& expected, Parse parse) {
    custom(names, type, help, expected, [&target, parse](const std::string& text) {
      const auto value = parse(text);
      if (value) target = *value;
      return value.has_value();
    });
  }

  template <typename Target, typename T>
  void number(const std::string& names, Target& target, T low, T high, const std::string& help) {
    const std::string expected =
        fmt::format("a {}number from {} to {}", std::is_integral_v<T> ? "whole " : "", low, high);
    parsed(names, target, std::is_integral_v<T> ? "N" : "X", help, expected,
           [=](std::string_view text) { return parse_number(text, low, high); });
  }

  template <typename Target>
  void tokens(const std::string& names, Target& target, int low, const std::string& help) {
    parsed(names, target, "N", help, fmt::format("a number of tokens from {} to {}", low, kMaxTokens),
           [=](std::string_view text) { return parse_tokens(text, low); });
  }

  void toggle(const std::string& names, bool& target, const std::string& help) {
    command_.add_flag(names, target, help)->group(heading_);
  }

  void size(const std::string& names, std::optional<size_t>& target, const std::string& help) {
    parsed(names, target, "SIZE", help, "a size such as 24G or 512M", parse_memory_size);
  }

  void text(const std::string& names, std::optional<std::string>& target, const std::string& help) {
    parsed(names, target, "TEXT", help, "any text", [](const std::string& value) { return std::optional(value); });
  }

  template <typename Enum>
  void choice(const std::string& names, Enum& target, std::span<const std::string_view> choices,
              const std::string& help) {
    parsed(names, target, "NAME", fmt::format("{}: {} (default {})", help, listed(choices), name_of(target)),
           "one of " + listed(choices), [=](std::string_view text) { return parse_choice<Enum>(text, choices); });
  }

 private:
  CLI::App& command_;
  std::string heading_;
};

bool store_device(std::string_view text, Settings& settings) {
  if (text == "auto" || text == "cpu") {
    settings.device = text == "cpu" ? std::optional(DeviceKind::cpu) : std::nullopt;
    return true;
  }
  const std::optional<int> ordinal = text == "cuda"              ? 0
                                     : text.starts_with("cuda:") ? parse_number(text.substr(5), 0, 255)
                                                                 : std::nullopt;
  settings.device = DeviceKind::cuda;
  settings.gpu_ordinal = ordinal.value_or(0);
  return ordinal.has_value();
}

std::optional<PoolRequest> parse_pool(std::string_view text) {
  if (text == "auto") return PoolRequest{PoolRequest::Kind::automatic};
  if (text == "off") return PoolRequest{PoolRequest::Kind::off};
  const std::optional<int> tokens = parse_tokens(text, 1);
  return tokens ? std::optional(PoolRequest{PoolRequest::Kind::tokens, *tokens}) : std::nullopt;
}

void add_settings(CLI::App& command, Settings& settings) {
  Flags memory(command, "Device and memory");
  memory.custom("--device", "NAME", "auto, cpu or cuda:N; auto takes the GPU when there is one", "auto, cpu or cuda:N",
                [&settings](const std::string& text) { return store_device(text, settings); });
  memory.number("--threads", settings.threads, 1, 1024, "CPU threads (default: one per core)");
  memory.size("--gpu-memory", settings.gpu_memory, "Cap on GPU memory, such as 24G");
  memory.size("--host-memory", settings.host_memory,
              "Cap on keys and values in host RAM (default: half of what is free)");
  memory.size("--pinned-memory", settings.pinned_memory, "Cap on how much of that is pinned; the rest is slower");
  memory.tokens("--max-ctx", settings.context, 2, "The window (default: the model's own, or the largest that fits)");
  memory.number("--step-tokens", settings.step_tokens, 1, 16384,
                "Prompt tokens read in one step (default: up to 4096 on a GPU, 256 on the CPU)");

  Flags kv(command, "Keys and values");
  kv.parsed("--kvflash", settings.pool, "N|auto|off", "Tokens in the pool (default: as much of the window as fits)",
            "a number of tokens, auto or off", parse_pool);
  kv.choice("--kvflash-policy", settings.policy, kPolicyNames, "Which pages a new token attends to");
  kv.tokens("--kvflash-budget", settings.budget, 1, "Tokens that it attends to (default: half the pool, at most 8192)");
  kv.tokens("--kvflash-dense", settings.dense, 0,
            "Position up to which it attends to everything (default: the pool's size)");
  kv.number("--kvflash-index-bits", settings.format.index_bits, 1, 2,
            "Index bits per key dimension (default 2; heads of 256 always get 1)");
  kv.toggle("--kvflash-pin", settings.pin, "Always attend to the system prompt, outside the budget");
  kv.choice("--cache-type-k", settings.format.keys, kKvTypeNames, "Type of keys");
  kv.choice("--cache-type-v", settings.format.values, kKvTypeNames, "Type of values");

  constexpr int kMinWindow = kMinBudget - kChunkTokens;
  kv.custom("--fa-window", "N",
            "Attend only to the first 64 tokens and the newest N: lru with that budget, from the start",
            fmt::format("0 for no window, or a number of tokens from {}", kMinWindow),
            [&command, &settings](const std::string& text) {
              const std::optional<int> window = parse_tokens(text, kMinWindow);
              if (!window) return text == "0";
              for (const char* flag : {"--kvflash-policy", "--kvflash-budget", "--kvflash-dense"}) {
                if (command.count(flag) > 0) fail("--fa-window sets {} itself; leave one of them out", flag);
              }
              settings.policy = Policy::lru;
              settings.budget = kChunkTokens + *window;
              settings.dense = 0;
              return true;
            });
}

void add_files(CLI::App& command, Input& input, const std::string& help) {
  command.add_option("-f,--file", input.files, help)->type_name("FILE")->allow_extra_args(false)->group("Input");
}

void add_input(CLI::App& command, Input& input) {
  Flags(command, "Input").text("-p,--prompt", input.text, "Text, which comes after the files");
  add_files(command, input, "A text file, or - for standard input; may be repeated");
  Flags(command, "Input").toggle("--raw", input.raw, "No chat template, and special tokens may be spelled out");
}

void add_sampling(CLI::App& command, Sampling& sampling) {
  Flags flags(command, "Sampling (defaults come from the model)");
  flags.number("--temperature,--temp", sampling.temperature, 0.0F, 100.0F, "0 always takes the likeliest token");
  flags.number("--top-k", sampling.top_k, 0, kMaxTokens, "Keep this many of the likeliest tokens; 0 for all");
  flags.number("--top-p", sampling.top_p, 0.0F, 1.0F, "Keep the likeliest tokens up to this total probability");
  flags.number("--min-p", sampling.min_p, 0.0F, 1.0F, "Keep tokens with this share of the best one's probability");
  flags.number("--repetition-penalty,--repeat-penalty", sampling.repetition_penalty, 0.01F, 100.0F,
               "Divides the logits of recent tokens");
  flags.number("--presence-penalty", sampling.presence_penalty, -100.0F, 100.0F,
               "Subtracted from tokens that the reply has used");
  flags.number("--frequency-penalty", sampling.frequency_penalty, -100.0F, 100.0F, "The same, once for each use");
  flags.number("--penalty-window", sampling.penalty_window, 0, kMaxEditsPerRow,
               "Recent tokens that the penalties see (default 256)");
  flags.number("--seed", sampling.seed, uint64_t{0}, std::numeric_limits<uint64_t>::max(),
               "The same seed gives the same reply (default: random)");
}

void add_reply(CLI::App& command, Arguments& arguments) {
  Flags flags(command, "Reply");
  flags.text("--system", arguments.system, "The system message");
  flags.tokens("--max-tokens", arguments.max_tokens, 0, "Longest reply (default: until the window is full)");
  flags.parsed(
      "--thinking", arguments.thinking, "on|off", "For models that can reason first (default: their own)", "on or off",
      [](std::string_view text) { return text == "on" || text == "off" ? std::optional(text == "on") : std::nullopt; });
}

void add_benchmark(CLI::App& command, BenchmarkRequest& request) {
  Flags flags(command, "Benchmark");
  flags.parsed("--depth", request.depths, "N[,N...]", "Tokens of context before the timing starts (default 0)",
               "numbers of tokens, such as 0,64K", parse_token_set);
  flags.tokens("--prompt", request.prompt_tokens, 0, "Prompt tokens to time (default 512)");
  flags.tokens("--decode", request.decode_tokens, 0, "Decode steps to time (default 128)");
  flags.number("--repetitions", request.repetitions, 1, 1000, "Runs of each (default 3)");
}

void add_evaluation(CLI::App& command, Arguments& arguments) {
  add_files(command, arguments.input,
            "Long prose to score, and to hide facts in (default: the system's licence texts)");
  eval::Options& options = arguments.evaluation;
  Flags flags(command, "Evaluation");
  flags.parsed("--lengths", options.lengths, "N[,N...]", "Context lengths (default: two that reach well past the pool)",
               "numbers of tokens, such as 8K,32K", parse_token_set);
  flags.parsed("--tasks", options.tasks, "NAME[,NAME...]", "Some of " + listed(eval::kTaskNames),
               "some of " + listed(eval::kTaskNames), [](std::string_view text) {
                 return parse_set<eval::Task>(
                     text, [](std::string_view item) { return parse_choice<eval::Task>(item, eval::kTaskNames); });
               });
  flags.number("--haystacks", options.haystacks, 1, 1000,
               "Documents for each task and length, with up to 10 questions each (default 1)");
  flags.number("--scored-tokens", options.scored_tokens, 16, 4096,
               "Tokens of real text for the divergence (default 256)");
  flags.number("--seed", options.seed, uint64_t{0}, std::numeric_limits<uint64_t>::max(),
               "Chooses the haystacks (default 0)");
  flags.text("--plot", arguments.plot,
             "Write an SVG to this file; also tries the budgets from 256 to the dense length");
}

}  // namespace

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
  CLI::App& bench = add_command(Command::bench, "bench", "Measure speed after some tokens of context");
  add_benchmark(bench, arguments.benchmark);
  add_sampling(bench, arguments.sampling);
  add_settings(bench, arguments.settings);
  CLI::App& evaluate =
      add_command(Command::eval, "eval", "Measure what these settings cost in quality against full attention");
  add_evaluation(evaluate, arguments);
  add_settings(evaluate, arguments.settings);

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
    fail("no command given; use run, inspect, tokenize, bench or eval, or see tidepool --help");
  return arguments;
}

}  // namespace tidepool::cli

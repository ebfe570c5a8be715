#include <limits>

#include "cli/arguments.h"
#include "service/flags/flags.h"

namespace tidepool::cli {

void add_evaluation_flags(service::FlagTable& table, Arguments& arguments) {
  using namespace service;
  Flags input(table, "Input");
  input.list("-f,--file", arguments.input.files, "FILE",
             "Long prose to score, and to hide facts in (default: the system's licence texts)");
  input.list("--code", arguments.code_files, "FILE", "Source code for the task quote (default: generated functions)");
  eval::Options& options = arguments.evaluation;
  Flags flags(table, "Evaluation");
  flags.parsed("--lengths", options.lengths, "N[,N...]", "Context lengths (default: two that reach well past the pool)",
               "numbers of tokens, such as 8K,32K", parse_token_set);
  flags.parsed("--tasks", options.tasks, "NAME[,NAME...]",
               "Some of " + listed(eval::kTaskNames) + " (default: all but the last)",
               "some of " + listed(eval::kTaskNames), [](std::string_view text) {
                 return parse_set<eval::Task>(
                     text, [](std::string_view item) { return parse_choice<eval::Task>(item, eval::kTaskNames); });
               });
  flags.number("--haystacks", options.haystacks, Range{1, 1000},
               "Documents for each task and length, most with 10 cases (default 1)");
  flags.toggle("--ask-all", options.ask_all, "Also ask what full attention gets wrong, and count the cases gained");
  flags.toggle("--no-noise", options.skip_noise, "Skip the run that shows what rounding alone costs full attention");
  flags.number("--scored-tokens", options.scored_tokens, Range{16, 4096},
               "Tokens of real text for the divergence (default 256)");
  flags.number("--seed", options.seed, Range{uint64_t{0}, std::numeric_limits<uint64_t>::max()},
               "Chooses the haystacks (default 0)");
  flags.parsed("--budgets", options.budgets, "N[,N...]", "Other budgets to try, up to the dense length",
               "numbers of tokens, such as 512,2K", parse_token_set);
  flags.parsed("--keep-ratios", options.keep_ratios, "X[,X...]", "Other keep ratios to try, under compression",
               "ratios up to 1, such as 0.05,0.2",
               [](std::string_view text) { return parse_set<float>(text, parse_keep_ratio); });
  flags.list("--compare", arguments.comparisons, "FLAGS",
             "Also try your settings changed by these flags, as --compare='--kvflash-policy qk'; may be repeated");
  flags.text("--plot", arguments.plot,
             "Write an SVG to this file; also tries the budgets from 256 to the dense length");
}

}  // namespace tidepool::cli

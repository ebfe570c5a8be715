#include "cli/completion.h"

#include <fmt/format.h>

#include "base/error.h"
#include "base/printable.h"

namespace tidepool::cli {
namespace {

constexpr std::string_view kBashScript = R"(_tidepool() {{
  local words="{} --help --version" current=${{COMP_WORDS[COMP_CWORD]}}
  if ((COMP_CWORD > 1)); then
    case ${{COMP_WORDS[1]}} in
{}    esac
    [[ $current == -* || ($COMP_CWORD == 2 && $words != -*) ]] || return 0
  fi
  COMPREPLY=($(compgen -W "$words" -- "$current"))
}}
complete -o default -F _tidepool tidepool
)";

std::string fish_script(const std::vector<CommandWords>& commands) {
  std::string script;
  for (const auto& [name, words] : commands) {
    script += fmt::format("complete -c tidepool -f -n __fish_use_subcommand -a {}\n", name);
    for (const std::string& word : words) {
      script += fmt::format("complete -c tidepool -n '__fish_seen_subcommand_from {}' {}\n", name,
                            word.starts_with("--") ? "-l " + word.substr(2) : "-a " + word);
    }
  }
  return script;
}

}  // namespace

std::string completion_script(std::string_view shell, const std::vector<CommandWords>& commands) {
  if (shell == "fish") return fish_script(commands);
  if (shell != "bash" && shell != "zsh")
    fail("there is no completion for '{}'; name bash, zsh or fish", printable(shell));
  std::vector<std::string> names;
  std::string cases;
  for (const auto& [name, words] : commands) {
    names.push_back(name);
    cases += fmt::format("      {}) words=\"{}\" ;;\n", name, fmt::join(words, " "));
  }
  return (shell == "zsh" ? "autoload -U +X bashcompinit && bashcompinit\n" : "") +
         fmt::format(kBashScript, fmt::join(names, " "), cases);
}

}  // namespace tidepool::cli

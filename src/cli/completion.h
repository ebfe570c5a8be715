#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tidepool::cli {

struct CommandWords {
  std::string name;
  std::vector<std::string> words;  // its flags, and the fixed choices of its first argument
};

// For bash, zsh or fish. Whatever is no flag or command completes as a file name.
std::string completion_script(std::string_view shell, const std::vector<CommandWords>& commands);

}  // namespace tidepool::cli

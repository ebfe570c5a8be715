#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace tidepool::cli {

// The text that a command works on.
struct Input {
  std::vector<std::string> files;  // "-" is standard input
  std::optional<std::string> text;
  bool raw = false;

  bool given() const { return text || !files.empty(); }
};

// Makes standard input the last of the files, unless it is a terminal or is among them already.
void add_redirected_input(Input& input);

// The files and then the text. Blank lines part them, except in raw input, which is joined as it is.
std::string read_input(const Input& input, std::vector<size_t>* file_ends = nullptr);

}  // namespace tidepool::cli

#pragma once

#include <memory>
#include <optional>
#include <string>

namespace tidepool::cli {

// Reads a chat's messages from standard input. A terminal gets line editing and history, and no limit on a line's
// length; there, Ctrl-C discards the message being typed.
class LineReader {
 public:
  LineReader();
  ~LineReader();

  // A backslash at the end of a line continues the message. Nothing at the end of the input.
  std::optional<std::string> read_message();

 private:
  class Editor;

  std::optional<std::string> read_line(bool continued);

  std::unique_ptr<Editor> editor_;  // null without a terminal
};

}  // namespace tidepool::cli

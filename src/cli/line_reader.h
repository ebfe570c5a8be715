#pragma once

#include <histedit.h>

#include <memory>
#include <optional>
#include <string>

namespace tidepool::cli {

// Reads a chat's messages from the terminal, with line editing and history and no limit on a line's length. Pasted text
// goes into the message as it is, and Ctrl-C discards the message.
class LineReader {
 public:
  LineReader();
  ~LineReader();

  // A backslash typed at the end of a line continues the message. Nothing after Ctrl-D.
  std::optional<std::string> read_message();

 private:
  static LineReader& of(EditLine* editor);
  static unsigned char discard(EditLine* editor, int key);
  static unsigned char paste(EditLine* editor, int key);

  std::optional<std::string> read_line(bool continued);
  void take_terminal();

  std::unique_ptr<History, void (*)(History*)> history_{history_init(), history_end};
  std::unique_ptr<EditLine, void (*)(EditLine*)> editor_{nullptr, el_end};
  // Of the last line.
  bool discarded_ = false;
  std::string after_paste_;  // what it held then
};

}  // namespace tidepool::cli

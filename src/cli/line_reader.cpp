#include "cli/line_reader.h"

#include <histedit.h>
#include <termios.h>
#include <unistd.h>

#include <clocale>
#include <cstdio>
#include <iostream>

namespace tidepool::cli {

class LineReader::Editor {
 public:
  Editor() {
    constexpr int kHistoryLines = 1000;
    std::setlocale(LC_CTYPE, "C.UTF-8");  // in the C locale, libedit drops all but ASCII
    line_.reset(el_init("tidepool", stdin, stderr, stderr));
    HistEvent event;
    history(history_.get(), &event, H_SETSIZE, kHistoryLines);
    el_set(line_.get(), EL_EDITOR, "emacs");
    el_set(line_.get(), EL_HIST, history, history_.get());
    el_set(line_.get(), EL_CLIENTDATA, this);
    el_set(line_.get(), EL_ADDFN, "discard", "Discard the message", discard);
    el_set(line_.get(), EL_BIND, "^C", "discard", nullptr);
  }

  // Whether the last read ended with Ctrl-C.
  bool discarded() const { return discarded_; }

  std::optional<std::string> read(bool continued) {
    const char* (*const first)(EditLine*) = [](EditLine* /*line*/) { return "> "; };
    const char* (*const further)(EditLine*) = [](EditLine* /*line*/) { return ". "; };
    el_set(line_.get(), EL_PROMPT, continued ? further : first);
    take_terminal();
    discarded_ = false;
    int length = 0;
    const char* text = el_gets(line_.get(), &length);
    if (text == nullptr) {
      std::fputc('\n', stderr);
      return {};
    }
    std::string line = text;
    if (line.ends_with('\n')) line.pop_back();
    HistEvent event;
    if (!line.empty()) history(history_.get(), &event, H_ENTER, line.c_str());
    return line;
  }

 private:
  // Left to itself, libedit prompts first, and a Ctrl-D typed before it changes the terminal's mode is lost. Ctrl-C
  // becomes a key, since a signal just before the read would be lost too. el_gets() restores the mode.
  void take_terminal() {
    el_set(line_.get(), EL_PREP_TERM, 1);
    termios mode{};
    if (tcgetattr(STDIN_FILENO, &mode) != 0) return;
    mode.c_cc[VINTR] = _POSIX_VDISABLE;
    tcsetattr(STDIN_FILENO, TCSANOW, &mode);
  }

  static unsigned char discard(EditLine* line, int /*key*/) {
    void* editor = nullptr;
    el_get(line, EL_CLIENTDATA, &editor);
    static_cast<Editor*>(editor)->discarded_ = true;
    return CC_EOF;
  }

  bool discarded_ = false;
  std::unique_ptr<History, void (*)(History*)> history_{history_init(), history_end};
  std::unique_ptr<EditLine, void (*)(EditLine*)> line_{nullptr, el_end};
};

LineReader::LineReader() : editor_(isatty(STDIN_FILENO) != 0 ? std::make_unique<Editor>() : nullptr) {}

LineReader::~LineReader() = default;

std::optional<std::string> LineReader::read_line(bool continued) {
  if (editor_) return editor_->read(continued);
  std::string line;
  if (!std::getline(std::cin, line)) return {};
  if (line.ends_with('\r')) line.pop_back();
  return line;
}

std::optional<std::string> LineReader::read_message() {
  for (std::string message;; message.back() = '\n') {
    const std::optional<std::string> line = read_line(!message.empty());
    if (editor_ && editor_->discarded()) return "";
    if (!line) return message.empty() ? std::nullopt : std::optional(message);
    message += *line;
    if (!line->ends_with('\\')) return message;
  }
}

}  // namespace tidepool::cli

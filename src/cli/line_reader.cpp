#include "cli/line_reader.h"

#include <histedit.h>
#include <unistd.h>

#include <clocale>
#include <cstdio>
#include <iostream>

#include "cli/terminal.h"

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
  }

  std::optional<std::string> read(bool continued) {
    const char* (*const first)(EditLine*) = [](EditLine* /*line*/) { return "> "; };
    const char* (*const further)(EditLine*) = [](EditLine* /*line*/) { return ". "; };
    el_set(line_.get(), EL_PROMPT, continued ? further : first);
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
  std::optional<InterruptGuard> guard;
  if (editor_) guard.emplace(InterruptGuard::Reads::fail);
  for (std::string message;; message.back() = '\n') {
    const std::optional<std::string> line = read_line(!message.empty());
    if (!line && guard && InterruptGuard::interrupted()) return "";
    if (!line) return message.empty() ? std::nullopt : std::optional(message);
    message += *line;
    if (!line->ends_with('\\')) return message;
  }
}

}  // namespace tidepool::cli

#include "cli/line_reader.h"

#include <termios.h>
#include <unistd.h>

#include <clocale>
#include <cstdio>

#include "base/standard_streams.h"

namespace tidepool::cli {
namespace {

constexpr int kHistoryLines = 1000;
constexpr const char* kPasteStart = "\x1b[200~";
constexpr std::wstring_view kPasteEnd = L"\x1b[201~";

// Asks the terminal to put those two around whatever is pasted.
void set_bracketed_paste(bool on) {
  if (isatty(STDERR_FILENO) != 0) write_standard_error(on ? "\x1b[?2004h" : "\x1b[?2004l");
}

}  // namespace

LineReader::LineReader() {
  std::setlocale(LC_CTYPE, "C.UTF-8");  // in the C locale, libedit drops all but ASCII
  editor_.reset(el_init("tidepool", stdin, stderr, stderr));
  HistEvent event;
  history(history_.get(), &event, H_SETSIZE, kHistoryLines);
  el_set(editor_.get(), EL_EDITOR, "emacs");
  el_set(editor_.get(), EL_HIST, history, history_.get());
  el_set(editor_.get(), EL_CLIENTDATA, this);
  el_set(editor_.get(), EL_ADDFN, "discard", "Discard the message", discard);
  el_set(editor_.get(), EL_BIND, "^C", "discard", nullptr);
  el_set(editor_.get(), EL_ADDFN, "paste", "Insert pasted text", paste);
  el_set(editor_.get(), EL_BIND, kPasteStart, "paste", nullptr);
}

LineReader::~LineReader() { set_bracketed_paste(false); }

std::optional<std::string> LineReader::read_message() {
  for (std::string message;; message.back() = '\n') {
    const std::optional<std::string> line = read_line(!message.empty());
    if (discarded_) return "";
    if (!line) return message.empty() ? std::nullopt : std::optional(message);
    message += *line;
    if (!line->ends_with('\\') || line == after_paste_) return message;
  }
}

std::optional<std::string> LineReader::read_line(bool continued) {
  const char* (*const first)(EditLine*) = [](EditLine* /*editor*/) { return "> "; };
  const char* (*const further)(EditLine*) = [](EditLine* /*editor*/) { return ". "; };
  el_set(editor_.get(), EL_PROMPT, continued ? further : first);
  take_terminal();
  discarded_ = false;
  after_paste_.clear();
  int length = 0;
  const char* text = el_gets(editor_.get(), &length);
  if (text == nullptr) {
    write_standard_error("\n");
    return {};
  }
  std::string line = text;
  if (line.ends_with('\n')) line.pop_back();
  HistEvent event;
  if (!line.empty()) history(history_.get(), &event, H_ENTER, line.c_str());
  return line;
}

// Left to itself, libedit prompts first, and a Ctrl-D typed before it changes the terminal's mode is lost. Ctrl-C
// becomes a key, since a signal just before the read would be lost too. el_gets() restores the mode.
void LineReader::take_terminal() {
  el_set(editor_.get(), EL_PREP_TERM, 1);
  set_bracketed_paste(true);  // each time, since a shell turns it off around Ctrl-Z
  termios mode{};
  if (tcgetattr(STDIN_FILENO, &mode) != 0) return;
  mode.c_cc[VINTR] = _POSIX_VDISABLE;
  mode.c_iflag &= ~(INLCR | ICRNL);  // which would make two line ends of a pasted CR LF
  tcsetattr(STDIN_FILENO, TCSANOW, &mode);
}

LineReader& LineReader::of(EditLine* editor) {
  void* reader = nullptr;
  el_get(editor, EL_CLIENTDATA, &reader);
  return *static_cast<LineReader*>(reader);
}

unsigned char LineReader::discard(EditLine* editor, int /*key*/) {
  of(editor).discarded_ = true;
  return CC_EOF;
}

// Terminals send a line's end as CR.
unsigned char LineReader::paste(EditLine* editor, int /*key*/) {
  std::wstring text;
  for (wchar_t key = 0, last = 0; !text.ends_with(kPasteEnd); last = key) {
    if (el_wgetc(editor, &key) != 1) return CC_EOF;
    if (key != L'\0' && (key != L'\n' || last != L'\r')) text += key == L'\r' ? L'\n' : key;
  }
  text.resize(text.size() - kPasteEnd.size());
  el_winsertstr(editor, text.c_str());
  const LineInfo* line = el_line(editor);
  of(editor).after_paste_.assign(line->buffer, line->lastchar);
  return CC_REFRESH;
}

}  // namespace tidepool::cli

#include "cli/terminal.h"

#include <fmt/core.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <memory>
#include <string>

#include "base/standard_streams.h"
#include "base/stopwatch.h"

namespace tidepool::cli {
namespace {

constexpr int kBarWidth = 30;

std::atomic<bool> interrupt_flag;

class ProgressBar {
 public:
  ~ProgressBar() { erase(); }

  void report(std::string_view task, uint64_t done, uint64_t total) {
    if (task != task_ || done < done_) {
      task_ = task;
      watch_ = {};
      first_done_ = done;
      drawn_at_ = 0;
    }
    done_ = done;
    const double seconds = watch_.seconds();
    if (done >= total) return erase();
    if (seconds - drawn_at_ < (terminal_ ? 0.1 : 5) || done == first_done_) return;
    drawn_at_ = seconds;

    const double share = static_cast<double>(done) / static_cast<double>(total);
    const double left = seconds * static_cast<double>(total - done) / static_cast<double>(done - first_done_);
    const std::string bar(static_cast<size_t>(share * kBarWidth), '#');
    const std::string line =
        fmt::format("{:.30} [{:.<{}}] {:3.0f}%, {:.0f} s left", task, bar, kBarWidth, 100 * share, left);
    write_standard_error(terminal_ ? "\r" + line + "\x1b[K" : line + "\n");
    showing_ = terminal_;
  }

 private:
  void erase() {
    if (showing_) write_standard_error("\r\x1b[K");
    showing_ = false;
  }

  bool terminal_ = isatty(STDERR_FILENO) != 0;
  bool showing_ = false;
  std::string task_;
  Stopwatch watch_;
  uint64_t first_done_ = 0;
  uint64_t done_ = 0;
  double drawn_at_ = 0;
};

}  // namespace

Progress progress_bar() {
  return [bar = std::make_shared<ProgressBar>()](std::string_view task, uint64_t done, uint64_t total) {
    bar->report(task, done, total);
  };
}

void print_reply_text(std::string_view text) {
  static const bool terminal = isatty(STDOUT_FILENO) != 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const bool c0 = (byte < 0x20 && byte != '\n' && byte != '\t') || byte == 0x7f;
    const bool c1 = byte == 0xc2 && i + 1 < text.size() && static_cast<unsigned char>(text[i + 1]) < 0xa0;
    if (terminal && (c0 || c1)) {
      fmt::print("\\x{:02x}", static_cast<unsigned char>(text[c1 ? ++i : i]));
    } else {
      std::putchar(byte);
    }
  }
  std::fflush(stdout);
}

InterruptGuard::InterruptGuard() {
  interrupt_flag = false;
  struct sigaction action {};
  action.sa_handler = [](int /*signal*/) { interrupt_flag = true; };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  sigaction(SIGINT, &action, nullptr);
}

InterruptGuard::~InterruptGuard() { std::signal(SIGINT, SIG_DFL); }

bool InterruptGuard::interrupted() { return interrupt_flag; }

}  // namespace tidepool::cli

#include "cli/terminal.h"

#include <fmt/core.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>

namespace tidepool::cli {
namespace {

std::atomic<bool> interrupt_flag;

}  // namespace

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

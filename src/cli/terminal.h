#pragma once

#include <string_view>

namespace tidepool::cli {

// Writes a reply to standard output at once. On a terminal, control characters are shown and not obeyed.
void print_reply_text(std::string_view text);

// While one exists, Ctrl-C sets a flag and does not end the process. A second Ctrl-C does end it.
class InterruptGuard {
 public:
  InterruptGuard();
  ~InterruptGuard();
  InterruptGuard(const InterruptGuard&) = delete;
  InterruptGuard& operator=(const InterruptGuard&) = delete;

  static bool interrupted();
};

}  // namespace tidepool::cli

#include "base/standard_streams.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <climits>
#include <csignal>
#include <mutex>

namespace tidepool {
namespace {

constexpr int kPatienceMilliseconds = 100;  // with a reader that has kept up so far

std::atomic<bool> may_wait = true;

// A pipe that has room at all has room for PIPE_BUF, so no write blocks.
bool write_within(int milliseconds, std::string_view text) {
  while (!text.empty()) {
    pollfd output{STDERR_FILENO, POLLOUT};
    const int ready = poll(&output, 1, milliseconds);
    const ssize_t written = ready > 0 ? write(STDERR_FILENO, text.data(), std::min<size_t>(text.size(), PIPE_BUF)) : -1;
    if (ready == 0 || (written < 0 && errno != EINTR)) return false;
    text.remove_prefix(std::max<ssize_t>(written, 0));
  }
  return true;
}

}  // namespace

// open() returns the lowest free number.
void fill_closed_standard_streams() {
  for (const int number : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(number, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

void write_standard_error(std::string_view text) {
  static std::mutex mutex;
  static size_t dropped = 0;
  const std::lock_guard lock(mutex);
  if (dropped > 0) {
    std::array<char, 96> notice{};
    const char* end =
        fmt::format_to(notice.data(), "warning: {} lines were dropped while nothing read them\n", dropped);
    if (write_within(0, {notice.data(), end})) dropped = 0;
  }
  if (dropped > 0 || !write_within(may_wait ? -1 : kPatienceMilliseconds, text)) ++dropped;
}

// Unlike SIG_IGN, a handler is not handed down to the programs that this one starts.
void never_wait_for_standard_error() {
  std::signal(SIGPIPE, [](int /*signal*/) {});
  may_wait = false;
}

}  // namespace tidepool

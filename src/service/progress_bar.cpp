#include "service/progress_bar.h"

#include <fmt/core.h>
#include <unistd.h>

#include <memory>
#include <string>

#include "base/standard_streams.h"
#include "base/stopwatch.h"

namespace tidepool::service {
namespace {

constexpr int kBarWidth = 30;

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

Progress progress_for(const Config& config) {
  if (config.quiet) return {};
  return [bar = std::make_shared<ProgressBar>()](std::string_view task, uint64_t done, uint64_t total) {
    bar->report(task, done, total);
  };
}

}  // namespace tidepool::service

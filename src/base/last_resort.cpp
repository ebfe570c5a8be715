#include "base/last_resort.h"

#include <cstdlib>
#include <exception>
#include <new>

#include "base/log.h"

namespace tidepool {

void log_current_exception() {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    log(LogLevel::error, "out of host memory; lower --max-ctx or free some memory");
  } catch (const std::exception& error) {
    log(LogLevel::error, error.what());
  }
}

void exit_on_uncaught_exception() {
  static const std::terminate_handler kAbort = std::set_terminate([] {
    if (std::current_exception()) {
      log_current_exception();
    } else if (std::uncaught_exceptions() == 0) {
      kAbort();  // a defect of ours, which deserves its core dump
    }
    log(LogLevel::error, "a failure left no way to go on; start the program again");
    std::_Exit(EXIT_FAILURE);
  });
}

}  // namespace tidepool

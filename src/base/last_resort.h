#pragma once

namespace tidepool {

// Logs the exception that is being handled. It needs no memory of its own.
void log_current_exception();

// From now on an exception that nothing can catch, such as one from a destructor that runs out of memory, is logged and
// ends the process with status 1 rather than by a signal.
void exit_on_uncaught_exception();

}  // namespace tidepool

#pragma once

#include <string_view>

namespace tidepool {

// Puts /dev/null in the place of each standard stream that is closed. Otherwise the next socket or file to be opened
// would get its number, and with it the log.
void fill_closed_standard_streams();

// Writes the whole text or, if nobody reads any more, nothing. Any thread may call it.
void write_standard_error(std::string_view text);

// For a server, which must outlive whoever reads its output: from now on a closed pipe does not end the process, and
// texts that a full one cannot take are dropped and counted.
void never_wait_for_standard_error();

}  // namespace tidepool

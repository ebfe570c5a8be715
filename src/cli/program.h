#pragma once

#include <string>
#include <vector>

namespace tidepool::cli {

// All of the program: `words` leaves out its name, errors are logged, and the result is the exit status.
int run_program(std::vector<std::string> words);

}  // namespace tidepool::cli

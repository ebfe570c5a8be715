#include "cli/input.h"

#include <unistd.h>

#include <sys/stat.h>
#include <algorithm>
#include <chrono>
#include <future>

#include "base/log.h"
#include "text/text_file.h"

namespace tidepool::cli {
namespace {

bool is_standard_input(const std::string& path) {
  struct stat named {};
  struct stat input {};
  return path == "-" || (stat(path.c_str(), &named) == 0 && fstat(STDIN_FILENO, &input) == 0 &&
                         named.st_dev == input.st_dev && named.st_ino == input.st_ino);
}

// A script may have handed down a pipe that it never closes.
std::string read_standard_input() {
  std::future<std::string> text = std::async(std::launch::async, read_text_file, "-");
  if (text.wait_for(std::chrono::seconds(1)) == std::future_status::timeout)
    log_warning("waiting for the end of standard input; if it has no text for the model, add </dev/null");
  return text.get();
}

}  // namespace

void add_redirected_input(Input& input) {
  if (isatty(STDIN_FILENO) == 0 && std::ranges::none_of(input.files, is_standard_input)) input.files.emplace_back("-");
}

std::string read_input(const Input& input, std::vector<size_t>* file_ends) {
  std::string all;
  const auto add = [&](const std::string& part) {
    while (!input.raw && !all.empty() && !part.empty() && !all.ends_with("\n\n")) all += '\n';
    all += part;
  };
  for (const std::string& path : input.files) {
    const std::string text = path == "-" ? read_standard_input() : read_text_file(path);
    add(text);
    if (file_ends != nullptr && !text.empty()) file_ends->push_back(all.size());
  }
  add(input.text.value_or(""));
  return all;
}

}  // namespace tidepool::cli

#pragma once

#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>

namespace tidepool {

// Owns the result of open(2), which may be a failure.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (is_open()) close(number_);
  }

  bool is_open() const { return number_ >= 0; }
  int get() const { return number_; }

 private:
  int number_;
};

inline std::string errno_text() { return std::generic_category().message(errno); }

}  // namespace tidepool

#pragma once

#include "base/error.h"

namespace tidepool::jinja {

// Counts a level of recursion while it lives, so that a template cannot overflow the stack.
class Nesting {
 public:
  Nesting(int& depth, int limit) : depth_(depth) {
    if (depth_ == limit) fail("it nests too deeply");
    ++depth_;
  }
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting() { --depth_; }

 private:
  int& depth_;
};

}  // namespace tidepool::jinja

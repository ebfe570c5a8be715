#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "emulator/threads.h"

namespace tidepool::emulator {

// What fills memory that nothing has written: a NaN in every float type, and -1 as an index.
inline constexpr uint8_t kUnwritten = 0xff;

// A block's shared memory. Each variable is an allocation of its own, so the sanitizer knows its bounds.
class SharedMemory {
 public:
  // For the blocks of another grid.
  void reset(size_t dynamic_bytes);
  // For another block of the same grid.
  void forget_contents();

  void* dynamic() const { return variables_.front().data.get(); }
  // Made when a thread first comes to the declaration. A fault if the card has no room for it.
  void* variable(const void* declaration, size_t bytes, size_t alignment);

 private:
  struct Variable {
    const void* declaration;
    size_t bytes;
    std::unique_ptr<void, void (*)(void*)> data;
  };

  std::vector<Variable> variables_;  // the dynamic memory comes first
};

// rewrite_shared.py turns each __shared__ declaration into a call of one of these.
template <typename T>
T* dynamic_shared() {
  return static_cast<T*>(shared_memory().dynamic());
}

template <typename Declaration>
Declaration& static_shared() {
  static char identity;
  return *static_cast<Declaration*>(shared_memory().variable(&identity, sizeof(Declaration), alignof(Declaration)));
}

}  // namespace tidepool::emulator

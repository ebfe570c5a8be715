#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "device/device.h"

namespace tidepool {

// The arrays that hold a section of a chunk's index in each slot, such as one layer's key codes. In host memory,
// a chunk's sections follow one another, in the order in which their arrays were added.
class IndexSections {
 public:
  struct Array {
    std::byte* data = nullptr;  // [slot][section_bytes]
    size_t section_bytes = 0;
    Location location = Location::device;
  };

  IndexSections(Device& device, int slots) : device_(device), slots_(slots) {}

  // False if its sections are empty, and so left out.
  bool add(const Array& array);

  std::vector<std::span<std::byte>> in_slot(int slot) const;
  std::vector<std::span<std::byte>> on_host(std::byte* host) const;

  void save(int slot, std::byte* host);
  void load(int slot, const std::byte* host);

 private:
  // Arrays alike that follow one another, so that one copy moves all their sections.
  struct Run {
    Array first;
    size_t arrays = 1;
    size_t host_offset = 0;
    size_t host_stride = 0;
  };

  size_t array_bytes(const Array& array) const { return slots_ * array.section_bytes; }
  void await_host_arrays();

  Device& device_;
  size_t slots_;
  std::vector<Array> arrays_;
  std::vector<Run> runs_;
  size_t bytes_ = 0;  // of a chunk
};

}  // namespace tidepool

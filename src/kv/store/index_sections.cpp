#include "kv/store/index_sections.h"

#include <algorithm>

namespace tidepool {

bool IndexSections::add(const Array& array) {
  if (array.section_bytes == 0) return false;
  const auto continues = [&](const Run& run) {
    return array.section_bytes == run.first.section_bytes && array.location == run.first.location &&
           array.data == run.first.data + run.arrays * array_bytes(array) &&
           (run.arrays == 1 || bytes_ == run.host_offset + run.arrays * run.host_stride);
  };
  if (const auto run = std::ranges::find_if(runs_, continues); run != runs_.end()) {
    run->host_stride = (bytes_ - run->host_offset) / run->arrays++;
  } else {
    runs_.push_back({.first = array, .host_offset = bytes_, .host_stride = array.section_bytes});
  }
  arrays_.push_back(array);
  bytes_ += array.section_bytes;
  return true;
}

std::vector<std::span<std::byte>> IndexSections::in_slot(int slot) const {
  std::vector<std::span<std::byte>> sections;
  for (const Array& array : arrays_)
    sections.emplace_back(array.data + slot * array.section_bytes, array.section_bytes);
  return sections;
}

std::vector<std::span<std::byte>> IndexSections::on_host(std::byte* host) const {
  std::vector<std::span<std::byte>> sections;
  for (const Array& array : arrays_) host += sections.emplace_back(host, array.section_bytes).size();
  return sections;
}

void IndexSections::save(int slot, std::byte* host) {
  await_host_arrays();
  for (const auto& [first, arrays, host_offset, host_stride] : runs_) {
    device_.copy_strided({.to = host + host_offset,
                          .to_stride = host_stride,
                          .from = first.data + slot * first.section_bytes,
                          .from_stride = array_bytes(first),
                          .rows = arrays,
                          .row_bytes = first.section_bytes});
  }
}

void IndexSections::load(int slot, const std::byte* host) {
  await_host_arrays();
  for (const auto& [first, arrays, host_offset, host_stride] : runs_) {
    device_.copy_strided({.to = first.data + slot * first.section_bytes,
                          .to_stride = array_bytes(first),
                          .from = host + host_offset,
                          .from_stride = host_stride,
                          .rows = arrays,
                          .row_bytes = first.section_bytes});
  }
}

// A copy between two places on the host does not wait its turn.
void IndexSections::await_host_arrays() {
  if (std::ranges::any_of(runs_, [](const Run& run) { return run.first.location != Location::device; }))
    device_.synchronize();
}

}  // namespace tidepool

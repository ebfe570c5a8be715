#include "format/weights.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/error.h"
#include "base/printable.h"

namespace tidepool {
namespace {

// Rows and columns each fit an int, so the size in bytes cannot overflow.
TensorView shape_of(const std::filesystem::path& path, const TensorEntry& entry) {
  constexpr uint64_t kMaxExtent = std::numeric_limits<int>::max();
  TensorView view{.type = entry.type, .rows = 1, .columns = 1};
  for (const uint64_t dimension : entry.dimensions) {
    int& extent = view.columns == 1 ? view.columns : view.rows;
    if (dimension == 0 || dimension > kMaxExtent / extent)
      fail_corrupt(path, fmt::format("tensor '{}' has a dimension of {}", printable(entry.name), dimension));
    extent *= static_cast<int>(dimension);
  }
  const TypeInfo& info = type_info(entry.type);
  if ((entry.dimensions.empty() ? 1 : entry.dimensions[0]) % info.block_values != 0)
    fail_corrupt(path,
                 fmt::format("the rows of tensor '{}' are not whole {} blocks", printable(entry.name), info.name));
  return view;
}

}  // namespace

void fail_corrupt(const std::filesystem::path& path, std::string_view cause) {
  fail("{} is truncated or corrupt: {}; download it again", printable_path(path), cause);
}

uint64_t add_tensors(const std::filesystem::path& path, std::vector<TensorEntry> entries, std::string_view data,
                     Checkpoint::Tensors& tensors) {
  std::sort(entries.begin(), entries.end(), [](const auto& a, const auto& b) { return a.offset < b.offset; });
  uint64_t end = 0;
  uint64_t total = 0;
  for (const TensorEntry& entry : entries) {
    const auto refuse = [&](std::string_view fault) {
      fail_corrupt(path, fmt::format("tensor '{}' {}", printable(entry.name), fault));
    };
    TensorView view = shape_of(path, entry);
    if (entry.offset > data.size() || view.bytes() > data.size() - entry.offset) refuse("ends after the file does");
    if (entry.offset < end) refuse("overlaps another");
    view.data = reinterpret_cast<const std::byte*>(data.data() + entry.offset);
    if (!tensors.emplace(entry.name, view).second) refuse("occurs twice");
    end = entry.offset + view.bytes();
    total += view.bytes();
  }
  return total;
}

bool is_tower_tensor(std::string_view name) {
  constexpr std::array kMarks = {"visual.", "vision_", "vision.", "audio_", "audio."};
  // Some GGUF files carry their towers under one-letter prefixes.
  return name.starts_with("v.") || name.starts_with("a.") || name.starts_with("mm.") ||
         std::any_of(kMarks.begin(), kMarks.end(),
                     [&](const char* mark) { return name.find(mark) != std::string_view::npos; });
}

}  // namespace tidepool

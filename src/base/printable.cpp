#include "base/printable.h"

#include <fmt/core.h>

namespace tidepool {
namespace {

std::string escape(std::string_view text, bool ascii_only) {
  std::string out;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool plain = byte < 0x80 ? byte >= ' ' && byte != 0x7f : !ascii_only;
    out += plain ? std::string(1, c) : fmt::format("\\x{:02x}", byte);
  }
  return out;
}

}  // namespace

std::string printable(std::string_view text, size_t limit) {
  return escape(text.substr(0, limit), true) + (text.size() > limit ? "..." : "");
}

std::string printable_path(const std::filesystem::path& path) { return escape(path.native(), false); }

}  // namespace tidepool

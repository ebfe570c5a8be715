#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

struct pcre2_real_code_8;

namespace tidepool::schema {

inline constexpr char32_t kLastCode = 0x10FFFF;

struct CodeRange {
  char32_t first;
  char32_t last;

  auto operator<=>(const CodeRange&) const = default;  // NOLINT(modernize-use-nullptr): it misreads <=>
};

// A schema's `pattern`. Immutable.
class Regex {
 public:
  // Throws Error if it does not compile.
  explicit Regex(std::string_view source);

  // Whether it matches some part of `text`, which is UTF-8. Empty if that takes too long to tell, or if JavaScript and
  // Python disagree, as they do on whether é is a \w. The work is taken from `steps`.
  std::optional<bool> search(std::string_view text, int64_t& steps) const;

  size_t compiled_bytes() const;

  // In PCRE2's spelling.
  const std::string& source() const { return source_; }

 private:
  std::string source_;
  std::array<std::shared_ptr<pcre2_real_code_8>, 2> dialects_;
};

// The characters that an escape such as \p{Lu} matches, in order.
std::vector<CodeRange> property_ranges(std::string_view escape);

}  // namespace tidepool::schema

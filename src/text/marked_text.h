#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tidepool {

enum class TextSource : uint8_t { trusted, user };

// Text that remembers which of its bytes came from the user's data. Only the other bytes can spell a special token.
class MarkedText {
 public:
  struct Range {
    size_t begin;
    size_t end;

    bool operator==(const Range&) const = default;
  };

  MarkedText() = default;
  explicit MarkedText(std::string unmarked) : text_(std::move(unmarked)) {}
  static MarkedText from_user(std::string text);

  const std::string& text() const { return text_; }
  size_t size() const { return text_.size(); }
  bool empty() const { return text_.empty(); }

  // In order. None is empty and no two touch.
  const std::vector<Range>& marks() const { return marks_; }
  bool any_marked(size_t begin, size_t end) const;

  MarkedText slice(size_t begin, size_t end) const;
  void append(std::string_view text, TextSource source = TextSource::trusted);
  void append(const MarkedText& other);

 private:
  void mark(Range range);
  std::vector<Range>::const_iterator first_mark_ending_after(size_t offset) const;

  std::string text_;
  std::vector<Range> marks_;
};

}  // namespace tidepool

#include "text/marked_text.h"

#include <algorithm>

#include "base/assert.h"

namespace tidepool {

MarkedText MarkedText::from_user(std::string text) {
  MarkedText result(std::move(text));
  result.mark({0, result.size()});
  return result;
}

bool MarkedText::any_marked(size_t begin, size_t end) const {
  const auto first = first_mark_ending_after(begin);
  return first != marks_.end() && first->begin < end;
}

MarkedText MarkedText::slice(size_t begin, size_t end) const {
  TIDEPOOL_ASSERT(begin <= end && end <= size());
  MarkedText result(text_.substr(begin, end - begin));
  for (auto range = first_mark_ending_after(begin); range != marks_.end() && range->begin < end; ++range) {
    result.mark({std::max(range->begin, begin) - begin, std::min(range->end, end) - begin});
  }
  return result;
}

void MarkedText::append(std::string_view text, TextSource source) {
  if (source == TextSource::user) mark({size(), size() + text.size()});
  text_ += text;
}

void MarkedText::append(const MarkedText& other) {
  TIDEPOOL_ASSERT(&other != this);
  for (const Range& range : other.marks_) mark({size() + range.begin, size() + range.end});
  text_ += other.text_;
}

void MarkedText::mark(Range range) {
  if (range.begin == range.end) return;
  if (!marks_.empty() && marks_.back().end == range.begin) {
    marks_.back().end = range.end;
  } else {
    marks_.push_back(range);
  }
}

std::vector<MarkedText::Range>::const_iterator MarkedText::first_mark_ending_after(size_t offset) const {
  return std::partition_point(marks_.begin(), marks_.end(), [&](const Range& range) { return range.end <= offset; });
}

}  // namespace tidepool

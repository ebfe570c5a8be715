#include "text/special_tokens.h"

#include <algorithm>

#include "text/unicode.h"

namespace tidepool {

SpecialTokens::SpecialTokens(std::span<const TokenizerSpec::Entry> vocabulary) : vocabulary_(vocabulary) {
  for (Token id = 0; id < std::ssize(vocabulary); ++id) {
    const std::string& spelling = vocabulary[id].spelling;
    if (!vocabulary[id].is_special() || spelling.empty() || !is_utf8(spelling)) continue;
    ids_.try_emplace(spelling, id);
    std::vector<size_t>& sizes = sizes_[static_cast<uint8_t>(spelling[0])];
    const auto place = std::ranges::lower_bound(sizes, spelling.size(), std::greater());
    if (place == sizes.end() || *place != spelling.size()) sizes.insert(place, spelling.size());
  }
}

std::optional<SpecialTokens::Match> SpecialTokens::next(const MarkedText& text, size_t from) const {
  const std::string_view bytes = text.text();
  for (size_t at = from; at < bytes.size(); ++at) {
    for (const size_t size : sizes_[static_cast<uint8_t>(bytes[at])]) {
      const std::string_view spelling = bytes.substr(at, size);
      const std::optional<Token> token = find(spelling);
      if (!token) continue;
      Match match{*token, at, at + spelling.size()};
      if (text.any_marked(match.begin, match.end) && !trim_start(spelling, is_white_space).empty()) continue;
      const TokenizerSpec::Entry& entry = vocabulary_[*token];
      if (entry.eats_space_before) match.begin = from + trim_end(bytes.substr(from, at - from), is_white_space).size();
      if (entry.eats_space_after) match.end = bytes.size() - trim_start(bytes.substr(match.end), is_white_space).size();
      return match;
    }
  }
  return std::nullopt;
}

std::optional<Token> SpecialTokens::find(std::string_view spelling) const {
  const auto found = ids_.find(spelling);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace tidepool

#include "engine/cache/lexical_anchors.h"

#include <algorithm>
#include <cstdint>
#include <unordered_map>
#include <utility>

namespace tidepool {
namespace {

constexpr size_t kRare = 3;  // places in the text
constexpr size_t kTokensBefore = 16;
constexpr size_t kTokensAfter = 24;

template <typename Visit>
void for_each_gram(std::span<const Token> tokens, const Visit& visit) {
  for (size_t i = 0; i < tokens.size(); ++i) {
    visit(static_cast<uint64_t>(tokens[i]), i);
    if (i > 0) visit((static_cast<uint64_t>(tokens[i - 1]) + 1) << 32 | static_cast<uint64_t>(tokens[i]), i);
  }
}

}  // namespace

std::vector<bool> anchored_passages(std::span<const Token> text, std::span<const Token> question, size_t most) {
  std::unordered_map<uint64_t, std::vector<size_t>> places;
  for_each_gram(question, [&](uint64_t gram, size_t /*at*/) { places[gram]; });
  for_each_gram(text, [&](uint64_t gram, size_t at) {
    if (const auto found = places.find(gram); found != places.end() && found->second.size() <= kRare)
      found->second.push_back(at);
  });
  std::vector<std::pair<size_t, size_t>> anchors;  // how common, and where
  for (const auto& [gram, found] : places) {
    for (const size_t at : found) anchors.emplace_back(found.size(), at);
  }
  std::ranges::sort(anchors);
  std::vector<bool> anchored(text.size());
  size_t marked = 0;
  for (const auto& [count, at] : anchors) {
    if (count > kRare || marked >= most) break;
    for (size_t i = at - std::min(at, kTokensBefore); i < std::min(text.size(), at + kTokensAfter); ++i) {
      marked += anchored[i] ? 0 : 1;
      anchored[i] = true;
    }
  }
  return anchored;
}

}  // namespace tidepool

#include "engine/draft/lookup.h"

#include <algorithm>
#include <utility>

namespace tidepool {
namespace {

constexpr int kGram = 3;
constexpr int kMostMatchesTried = 64;
constexpr int kLongestMatch = 32;

uint64_t run_before(std::span<const Token> tokens, int position) {
  uint64_t run = 0;
  for (const Token token : tokens.subspan(position - kGram, kGram)) run = run << 21 ^ static_cast<uint64_t>(token);
  return run;
}

int match_length(std::span<const Token> tokens, int position) {
  int length = 0;
  while (length < std::min(position, kLongestMatch) &&
         tokens[position - 1 - length] == tokens[tokens.size() - 1 - length])
    ++length;
  return length;
}

}  // namespace

Draft Lookup::propose(const Job& job, int width) {
  const std::span<const Token> tokens = job.tokens;
  const auto size = static_cast<int>(tokens.size());
  Index& index = indexes_[job.sequence];
  if (index.job != job.number) index = {.job = job.number, .earlier = std::vector<int>(kGram)};
  for (auto position = static_cast<int>(index.earlier.size()); position <= size; ++position)
    index.earlier.push_back(std::exchange(index.latest[run_before(tokens, position)], position));

  // Among equals, the place that was being copied goes first; an edit of the same length does not lose it.
  int best = index.offset > 0 ? size - index.offset : 0;
  int longest = match_length(tokens, best);
  for (int tried = 0, at = index.earlier[size]; at > 0 && tried < kMostMatchesTried; at = index.earlier[at], ++tried) {
    if (const int length = match_length(tokens, at); length > longest) {
      best = at;
      longest = length;
    }
  }
  if (longest < kGram) return Draft::chain(tokens.back(), {});
  index.offset = size - best;

  // A short match promises little. A copy that catches up with the end repeats itself.
  std::vector<Token> copied;
  for (int i = 0; i < std::min(width, 2 * longest - kGram); ++i)
    copied.push_back(best + i < size ? tokens[best + i] : copied[i - index.offset]);
  return Draft::chain(tokens.back(), copied);
}

}  // namespace tidepool

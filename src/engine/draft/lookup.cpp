#include "engine/draft/lookup.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace tidepool {
namespace {

constexpr int kGram = 3;
constexpr int kMostMatchesTried = 64;
constexpr int kLongestMatch = 64;
constexpr size_t kFewestHashes = 1 << 14;

// In prose and in code alike, a match of n tokens ends with the next at a rate of about 1.85 / n.
float usual_miss_rate(int length) { return 1.85F / static_cast<float>(length); }
constexpr float kPriorMisses = 2;
constexpr float kMemory = 0.99F;  // of a job's own misses, from one guessed token to the next

size_t hash_of_run_before(std::span<const Token> tokens, int position) {
  uint64_t hash = 0;
  for (const Token token : tokens.subspan(position - kGram, kGram)) hash = (hash + token) * 0x9e3779b97f4a7c15;
  return hash >> 32;
}

int length_of_match(std::span<const Token> tokens, int position) {
  int length = 0;
  while (length < std::min(position, kLongestMatch) &&
         tokens[position - 1 - length] == tokens[tokens.size() - 1 - length])
    ++length;
  return length;
}

}  // namespace

void Lookup::Text::index(std::span<const Token> tokens) {
  for (auto position = static_cast<int>(earlier.size()); position <= std::ssize(tokens); ++position)
    earlier.push_back(std::exchange(latest[hash_of_run_before(tokens, position) & (latest.size() - 1)], position));
}

void Lookup::Text::judge_match(std::span<const Token> tokens) {
  for (int at = match_end, length = match_length; length >= kGram && at < std::ssize(tokens); ++at) {
    const bool missed = tokens[at] != tokens[at - offset];
    misses = kMemory * misses + (missed ? 1.0F : 0.0F);
    usual_misses = kMemory * usual_misses + usual_miss_rate(length);
    length = missed ? 0 : length + 1;
  }
}

// Among equals, the place that was being copied goes first; an edit of the same length does not lose it.
void Lookup::Text::find_match(std::span<const Token> tokens) {
  match_end = static_cast<int>(tokens.size());
  int best = offset > 0 ? match_end - offset : 0;
  match_length = length_of_match(tokens, best);
  for (int tried = 0, at = earlier[match_end]; at > 0 && tried < kMostMatchesTried; at = earlier[at], ++tried) {
    if (const int length = length_of_match(tokens, at); length > match_length) {
      best = at;
      match_length = length;
    }
  }
  if (match_length >= kGram) offset = match_end - best;
}

float Lookup::Text::chance_after(int length) const {
  return std::max(0.0F, 1 - usual_miss_rate(length) * (misses + kPriorMisses) / (usual_misses + kPriorMisses));
}

// A copy that catches up with the end repeats itself.
Guess Lookup::guess(const Job& job, int most_tokens) {
  const std::span<const Token> tokens = job.tokens;
  Text& text = texts_[job.sequence];
  if (text.job != job.number) {
    text = {.job = job.number,
            .latest = std::vector<int>(std::bit_ceil(std::max(tokens.size(), kFewestHashes))),
            .earlier = std::vector<int>(kGram)};
  }
  text.index(tokens);
  text.judge_match(tokens);
  text.find_match(tokens);

  Guess guess;
  float chance = 1;
  for (int i = 0; i < most_tokens && text.match_length >= kGram; ++i) {
    guess.tokens.push_back(i < text.offset ? tokens[text.match_end - text.offset + i] : guess.tokens[i - text.offset]);
    guess.chances.push_back(chance *= text.chance_after(text.match_length + i));
  }
  return guess;
}

}  // namespace tidepool

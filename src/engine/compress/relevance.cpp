#include "engine/compress/relevance.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "base/arithmetic.h"

namespace tidepool {
namespace {

constexpr std::string_view kTask = "scoring the prompt";
// Idle attention varies from question to question, so only what is well above it counts.
constexpr float kIdleMargin = 2;
// What a question points to often runs on into the next passage, or needs the one before to be understood.
constexpr float kShareOfNext = 0.5F;
constexpr float kShareOfPrevious = 0.25F;

// A question that is too long keeps its end.
std::vector<Token> asked(const Tokenizer& tokenizer, std::string_view question) {
  std::vector<Token> tokens = tokenizer.encode(fmt::format("\n\nQuestion: {}\nAnswer:", question), Specials::as_text);
  tokens.erase(tokens.begin(), tokens.end() - std::min<ptrdiff_t>(std::ssize(tokens), ScorerPlan::kQuestionRoom));
  return tokens;
}

size_t count_tokens(std::span<const Passage> passages) {
  return std::transform_reduce(passages.begin(), passages.end(), size_t{0}, std::plus(),
                               [](const Passage& passage) { return passage.tokens.size(); });
}

}  // namespace

void find_relevance(Scorer& scorer, const Tokenizer& tokenizer, const Digest& owner, std::string_view question,
                    std::span<Passage> passages, const Progress& progress) {
  const std::array questions = {asked(tokenizer, question), asked(tokenizer, "N/A")};
  // A model parks its idle attention on its first tokens, so a part opens with some that stand for nothing.
  const std::vector<Token> opening = tokenizer.with_bos(tokenizer.encode("Text:\n", Specials::as_text));
  const size_t room = scorer.plan().part_tokens - opening.size();
  const size_t total = count_tokens(passages);
  for (size_t done = 0, next = 0; next < passages.size();) {
    // Parts are of one size, since a token draws more attention in a shorter one.
    const size_t wanted = (total - done) / std::max<size_t>(1, ceil_div(total - done, room));
    const size_t first = next;
    std::vector<Token> part = opening;
    for (size_t size = 0; next < passages.size() && size <= wanted; ++next) {
      const std::vector<Token>& tokens = passages[next].tokens;
      if (size += tokens.size(); size > room && next > first) break;
      part.insert(part.end(), tokens.begin(), tokens.begin() + static_cast<ptrdiff_t>(std::min(tokens.size(), room)));
    }
    const auto shares = scorer.weigh(owner, part, questions, [&](size_t prefilled) {
      if (progress) progress(kTask, std::min(done + prefilled, total - 1), total);
    });
    size_t at = opening.size();
    for (Passage& passage : passages.subspan(first, next - first)) {
      for (const size_t end = std::min(at + passage.tokens.size(), part.size()); at < end; ++at)
        passage.relevance += std::max(0.0F, shares[0][at] - kIdleMargin * shares[1][at]);
      done += passage.tokens.size();
    }
  }
  if (progress) progress(kTask, total, total);
}

float keep_most_relevant(std::span<Passage> passages, int tokens) {
  std::vector<std::pair<float, size_t>> ranked;
  for (size_t i = 0; i < passages.size(); ++i) {
    const float before = i > 0 ? kShareOfNext * passages[i - 1].relevance : 0;
    const float after = i + 1 < passages.size() ? kShareOfPrevious * passages[i + 1].relevance : 0;
    ranked.emplace_back(std::max({passages[i].relevance, before, after}), i);
    if (passages[i].kept) tokens -= static_cast<int>(passages[i].tokens.size());
  }
  std::ranges::sort(ranked, std::greater());
  float all = 0;
  float kept = 0;
  for (const auto& [rank, i] : ranked) {
    Passage& passage = passages[i];
    if (!passage.kept && tokens > 0) {
      passage.kept = true;
      tokens -= static_cast<int>(passage.tokens.size());
    }
    all += passage.relevance;
    kept += passage.kept ? passage.relevance : 0;
  }
  return all > 0 ? kept / all : 1;
}

}  // namespace tidepool

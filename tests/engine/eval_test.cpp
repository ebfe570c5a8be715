#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <sstream>

#include "eval/evaluation.h"
#include "eval/statistics.h"
#include "eval/tasks.h"

namespace tidepool::eval {
namespace {

int count_words(std::string_view text) { return 1 + static_cast<int>(std::count(text.begin(), text.end(), ' ')); }

Haystack haystack(Task task, uint64_t seed) {
  return make_haystack(task, 3000, split_sentences("It rained.  The road\nwas wet. Nobody came. "), count_words, seed);
}

TEST(Tasks, ANumberMayHaveACommaForItsThousands) {
  const Question question{"", {"123456", "654321"}};
  EXPECT_TRUE(question.answered_by("123,456 and 654,321"));
  EXPECT_TRUE(question.answered_by("123456,654321"));
  EXPECT_FALSE(question.answered_by("1,123,456 and 654321"));
}

TEST(Tasks, HaystacksFitWherePiecesCostMoreTogether) {
  const TokenCounter count = [](std::string_view text) {
    int joints = 0;
    for (size_t at = 0; (at = text.find("\ndef", at + 1)) != std::string_view::npos;) ++joints;
    return count_words(text) + 2 * joints;
  };
  const int tokens = count(make_haystack(Task::code, 3000, {"It rained. "}, count, 1).document);
  EXPECT_LE(tokens, 3000);
  EXPECT_GE(tokens, 2900);
}

TEST(Tasks, HaystacksFitAndHoldEachAnswerAtItsDepth) {
  for (size_t index = 0; index < kTaskNames.size(); ++index) {
    const auto task = static_cast<Task>(index);
    SCOPED_TRACE(name_of(task));
    const Haystack made = haystack(task, 1);
    const std::string text = made.system.value_or("") + made.document;
    EXPECT_LE(count_words(text), 3000);
    EXPECT_GE(count_words(text), task == Task::frequent ? 1400 : 2100);  // count_words() is generous to short pieces
    EXPECT_EQ(made.document, haystack(task, 1).document);
    EXPECT_NE(text, haystack(task, 2).system.value_or("") + haystack(task, 2).document);
    ASSERT_FALSE(made.questions.empty());
    for (const Question& question : made.questions) {
      EXPECT_TRUE(question.answered_by(text));
      EXPECT_FALSE(question.answered_by(question.text));
      EXPECT_EQ(question.opener.has_value(), task == Task::follow_up);
      const double found = static_cast<double>(text.find(question.answers.front())) / static_cast<double>(text.size());
      EXPECT_NEAR(found, question.depth, 0.08);
    }
  }
}

TEST(Tasks, AParaphraseSharesNoWordWithItsFact) {
  const Haystack made = haystack(Task::paraphrase, 1);
  for (const Question& question : made.questions) {
    const size_t at = made.document.find(question.answers.front());
    const size_t begin = made.document.rfind(". ", at) + 1;
    std::string fact = made.document.substr(begin, made.document.find('.', at) - begin);
    std::ranges::transform(fact, fact.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
    std::istringstream words(fact);
    for (std::string word; words >> word;) EXPECT_FALSE(Question{.answers = {word}}.answered_by(question.text)) << word;
  }
}

TEST(Tasks, AReplyNeedsEveryAnswerAsAWholeWord) {
  const Question question{.answers = {"123456", "otter"}};
  EXPECT_TRUE(question.answered_by("**Otter**, and 123456."));
  EXPECT_FALSE(question.answered_by("otter 1234567"));
  EXPECT_FALSE(question.answered_by("123456"));
}

TEST(Tasks, TextWithoutSpacesIsCutBetweenCharacters) {
  std::string text;
  for (int i = 0; i < 1000; ++i) text += "\xe6\xbd\xae";
  const std::vector<std::string> sentences = split_sentences(text);
  EXPECT_GT(sentences.size(), 2U);
  for (const std::string& sentence : sentences) EXPECT_EQ(sentence.size() % 3, 0U);
}

TEST(Statistics, ACaseGainedDoesNotMakeUpForOneLost) {
  const Result result{
      .cases = {{Task::needle, 1024, 0, true}, {Task::keys, 1024, 0, true}, {Task::keys, 1024, 0, false}}};
  const Tally tally = result.retrieval({.solved = {true, false, true}});
  EXPECT_EQ(tally.gained, 1);
  EXPECT_EQ(tally.score().value().value, 0.5);
}

TEST(Statistics, IntervalsAndDivergenceMatchTheirFormulas) {
  const Estimate most = share_of(8, 10);
  EXPECT_NEAR(most.low, 0.4902, 1e-4);
  EXPECT_NEAR(most.high, 0.9433, 1e-4);
  EXPECT_NEAR(share_of(10, 10).low, 0.7225, 1e-4);

  std::vector<double> series(32, 1);
  std::fill_n(series.begin(), 16, 3);
  const Estimate mean = mean_of_series(series);
  EXPECT_EQ(mean.value, 2);
  EXPECT_NEAR(mean.high, 2 + 2.131 / std::sqrt(15), 1e-9);

  const std::array even = {5.0F, 5.0F};
  const std::array skewed = {0.0F, std::log(3.0F)};
  EXPECT_NEAR(kl_divergence(even, skewed), 0.5 * std::log(4.0 / 3), 1e-6);
}

}  // namespace
}  // namespace tidepool::eval

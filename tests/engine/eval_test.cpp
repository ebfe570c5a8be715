#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <regex>
#include <set>
#include <sstream>

#include "eval/evaluation.h"
#include "eval/statistics.h"
#include "eval/tasks.h"

namespace tidepool::eval {
namespace {

int count_words(std::string_view text) { return 1 + static_cast<int>(std::count(text.begin(), text.end(), ' ')); }

Haystack haystack(Task task, uint64_t seed, std::string_view code = "") {
  const Filler filler{.sentences = split_sentences("It rained.  The road\nwas wet. Nobody came. "),
                      .code_lines = split_lines(code)};
  return make_haystack(task, 3000, filler, count_words, seed);
}

TEST(Tasks, ANumberMayHaveACommaForItsThousands) {
  const Check check{.answers = {"123456", "654321"}};
  EXPECT_TRUE(check.met_by("123,456 and 654,321"));
  EXPECT_TRUE(check.met_by("123456,654321"));
  EXPECT_FALSE(check.met_by("1,123,456 and 654321"));
}

TEST(Tasks, HaystacksFitWherePiecesCostMoreTogether) {
  const TokenCounter count = [](std::string_view text) {
    int joints = 0;
    for (size_t at = 0; (at = text.find("\ndef", at + 1)) != std::string_view::npos;) ++joints;
    return count_words(text) + 2 * joints;
  };
  const int tokens = count(make_haystack(Task::code, 3000, {.sentences = {"It rained. "}}, count, 1).document);
  EXPECT_LE(tokens, 3000);
  EXPECT_GE(tokens, 2900);
}

TEST(Tasks, HaystacksFitAndHoldEachAnswerAtItsDepth) {
  for (size_t index = 0; index < kTaskNames.size(); ++index) {
    const auto task = static_cast<Task>(index);
    SCOPED_TRACE(name_of(task));
    const Haystack made = haystack(task, 1);
    const std::string text = made.system.value_or("") + made.document;
    EXPECT_LE(count_words(text) + made.reserved_tokens, 3000);
    EXPECT_GE(count_words(text) + made.reserved_tokens,
              task == Task::frequent ? 1400 : 2100);  // count_words() is generous to short pieces
    EXPECT_EQ(made.document, haystack(task, 1).document);
    EXPECT_NE(text, haystack(task, 2).system.value_or("") + haystack(task, 2).document);
    ASSERT_FALSE(made.questions.empty());
    for (const Question& question : made.questions) {
      EXPECT_FALSE(question.settled_by(question.lead));
      EXPECT_EQ(question.opener.has_value(), task == Task::follow_up);
      const Check& check = question.checks.front();
      EXPECT_FALSE(check.met_by(question.text));
      if (check.match != Match::word) continue;
      EXPECT_TRUE(check.met_by(text));
      const double found = static_cast<double>(text.find(check.answers.front())) / static_cast<double>(text.size());
      EXPECT_NEAR(found, check.depth, 0.08);
    }
  }
}

TEST(Tasks, NoTwoHaystacksShareASeed) {
  std::set<uint64_t> seeds;
  for (size_t task = 0; task < kTaskNames.size(); ++task) {
    for (int index = 0; index < 3; ++index)
      EXPECT_TRUE(seeds.insert(haystack_seed(0, static_cast<Task>(task), 1024, index)).second);
  }
}

TEST(Tasks, AQuoteGoesOnFromALeadThatStandsOnlyOnce) {
  std::string code;
  for (int i = 0; i < 100; ++i) code += "the same line again\n";
  const Haystack made = haystack(Task::quote, 1, code);
  EXPECT_TRUE(made.document.starts_with(code));
  EXPECT_GE(made.questions.size(), 9U);
  for (const Question& question : made.questions) {
    const std::string lead = question.lead.substr(question.lead.find('\n') + 1);
    const size_t at = made.document.find(lead);
    ASSERT_EQ(at, made.document.rfind(lead));
    const std::string right = question.lead + made.document.substr(at + lead.size(), 160);
    const std::string unfinished = right.substr(0, right.size() - 1);
    EXPECT_TRUE(question.checks.front().met_by(right));
    EXPECT_FALSE(question.checks.front().met_by(unfinished + "@"));
    EXPECT_FALSE(question.settled_by(unfinished));
    EXPECT_TRUE(question.settled_by(question.lead + "@"));
  }
}

TEST(Tasks, EachRecordIsACaseOfItsOwn) {
  const Haystack made = haystack(Task::records, 1);
  const std::regex fact(R"(The (\w+) crate has the serial number (\d+))");
  std::string reply;
  for (std::sregex_iterator at(made.document.begin(), made.document.end(), fact), end; at != end; ++at)
    reply +=
        at->format(reply.empty() ? R"({"crate": "$1", "serial": $020},)" : "{\n\"crate\":\"$1\",\n\"serial\":\"$2\"},");
  const auto met = [&](const Check& check) { return check.met_by(reply); };
  EXPECT_EQ(std::ranges::count_if(made.questions.front().checks, met), 19);
}

TEST(Tasks, WorkingOutTheSheetMeetsEveryCheckAndFillsHalfTheContext) {
  const Haystack made = haystack(Task::reasoning, 1);
  const std::regex step(R"(v\d+ = (?:v(\d+) \+ )?(\d+))");
  std::vector<int> values;
  std::string reply;
  for (std::sregex_iterator at(made.document.begin(), made.document.end(), step), end; at != end; ++at) {
    const bool given = !(*at)[1].matched;
    const int source = given ? 0 : values.at(std::stoi(at->str(1)) - 1);
    values.push_back(source + std::stoi(at->str(2)));
    reply += at->str() + (given ? "" : fmt::format(" = {} + {} = {}", source, at->str(2), values.back())) + ".\n";
  }
  const Question& question = made.questions.front();
  EXPECT_TRUE(reply.starts_with(question.lead));
  EXPECT_TRUE(question.settled_by(reply));
  EXPECT_FALSE(question.settled_by(reply.substr(0, reply.size() - 2)));
  EXPECT_GT(count_words(reply), 1200);
  EXPECT_LE(count_words(reply), question.max_tokens);
}

TEST(Tasks, AParaphraseSharesNoWordWithItsFact) {
  const Haystack made = haystack(Task::paraphrase, 1);
  for (const Question& question : made.questions) {
    const size_t at = made.document.find(question.checks.front().answers.front());
    const size_t begin = made.document.rfind(". ", at) + 1;
    std::string fact = made.document.substr(begin, made.document.find('.', at) - begin);
    std::ranges::transform(fact, fact.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
    std::istringstream words(fact);
    for (std::string word; words >> word;) EXPECT_FALSE(Check{.answers = {word}}.met_by(question.text)) << word;
  }
}

TEST(Tasks, AReplyNeedsEveryAnswerAsAWholeWord) {
  const Check check{.answers = {"123456", "otter"}};
  EXPECT_TRUE(check.met_by("**Otter**, and 123456."));
  EXPECT_FALSE(check.met_by("otter 1234567"));
  EXPECT_FALSE(check.met_by("123456"));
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

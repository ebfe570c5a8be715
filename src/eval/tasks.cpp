#include "eval/tasks.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <random>
#include <span>
#include <sstream>
#include <utility>

#include "base/arithmetic.h"

namespace tidepool::eval {
namespace {

constexpr int kQuestions = 10;
constexpr int kChecksOfLongReply = 20;
constexpr int kAnswerTokens = 40;           // for each thing that a short question asks for
constexpr size_t kLongestSentence = 400;    // bytes
constexpr uint64_t kSeedsPerHaystack = 64;  // fixed, so that a seed keeps its haystacks as tasks are added
static_assert(kTaskNames.size() <= kSeedsPerHaystack);

constexpr std::array<std::string_view, 40> kWords = {
    "walrus",  "falcon", "badger", "marmot", "osprey", "lizard", "beetle", "salmon", "jackal", "donkey",
    "turtle",  "gibbon", "otter",  "heron",  "bison",  "cobra",  "ferret", "lemur",  "magpie", "panda",
    "maple",   "cedar",  "willow", "tulip",  "orchid", "clover", "barley", "walnut", "mango",  "radish",
    "granite", "copper", "marble", "amber",  "quartz", "velvet", "cobalt", "linen",  "ivory",  "pewter"};

constexpr std::array<std::string_view, kQuestions> kSubjects = {
    "door code of the lighthouse", "serial number of the telescope", "population of the mountain village",
    "price of the racing yacht",   "postcode of the bakery",         "winning ticket in the lottery",
    "mileage of the fire engine",  "height of the volcano",          "attendance at the jazz festival",
    "account number of the zoo"};

// A fact, and a question that has no word in common with it.
constexpr std::array<std::pair<std::string_view, std::string_view>, kQuestions> kParaphrases = {{
    {"Our physician can be phoned on {}. ", "What number do I call to reach the doctor?"},
    {"Her automobile has travelled {} miles so far. ", "What distance did the woman's car cover?"},
    {"That town counts {} inhabitants today. ", "How many people live in the city?"},
    {"His house was sold for {} dollars. ", "How much money did the buyer pay to get the man's home?"},
    {"A blaze destroyed {} pines last summer. ", "How many trees were burnt in the fire?"},
    {"Our orchard yielded {} apples this autumn. ", "How many pieces of fruit were harvested?"},
    {"Her novel runs to {} words. ", "How long is the book that the woman wrote?"},
    {"A crowd of {} watched that football final. ", "How many spectators came to see the soccer match?"},
    {"His vessel hauled {} herring from deep water. ", "How many fish did the boat catch?"},
    {"That aircraft weighs {} kilograms when empty. ", "How heavy is the plane?"},
}};

// Draws only on the generator's own bits, which unlike the distributions are the same in every standard library.
class Dice {
 public:
  explicit Dice(uint64_t seed) : bits_(seed) {}

  size_t below(size_t limit) { return bits_() % limit; }
  double fraction() { return static_cast<double>(bits_() >> 11) * 0x1p-53; }
  std::string number() { return std::to_string(100000 + below(900000)); }

  template <typename T, size_t N>
  std::array<T, N> shuffled(std::array<T, N> items) {
    for (size_t i = N; i > 1; --i) std::swap(items[i - 1], items[below(i)]);
    return items;
  }

  // Somewhere in the index-th of `count` equal stretches, so that a haystack's questions cover all depths.
  double depth(int index, int count) { return (index + fraction()) / count; }

 private:
  std::mt19937_64 bits_;
};

// A haystack before its filler: what is planted where, and the source of the pieces between.
struct Draft {
  Haystack haystack;
  std::vector<std::pair<double, std::string>> planted;
  std::function<std::string()> filler;

  void plant(double depth, std::string text) { planted.emplace_back(depth, std::move(text)); }

  Question& ask(std::string text, std::vector<std::string> words, double depth) {
    const int max_tokens = kAnswerTokens * static_cast<int>(words.size());
    return haystack.questions.emplace_back(Question{
        .text = std::move(text), .checks = {{.answers = std::move(words), .depth = depth}}, .max_tokens = max_tokens});
  }

  // The reply may be a tenth longer than the one that is expected.
  void ask_at_length(Question question, std::string_view expected, const TokenCounter& count) {
    question.max_tokens = count(expected) * 11 / 10;
    haystack.reserved_tokens = count(question.text) + question.max_tokens;
    haystack.questions.push_back(std::move(question));
  }
};

void plant_needles(Dice& dice, bool after_another, Draft& draft) {
  const auto subjects = dice.shuffled(kSubjects);
  const auto question = [&](int i) { return fmt::format("What is the {}?", subjects[i % kQuestions]); };
  for (int i = 0; i < kQuestions; ++i) {
    const std::string number = dice.number();
    const double depth = dice.depth(i, kQuestions);
    draft.plant(depth, fmt::format("The {} is {}. ", subjects[i], number));
    Question& asked = draft.ask(question(i), {number}, depth);
    if (after_another) asked.opener = question(i + kQuestions / 2);
  }
}

void plant_paraphrases(Dice& dice, Draft& draft) {
  const auto pairs = dice.shuffled(kParaphrases);
  for (int i = 0; i < kQuestions; ++i) {
    const std::string number = dice.number();
    const double depth = dice.depth(i, kQuestions);
    draft.plant(depth, fmt::format(fmt::runtime(pairs[i].first), number));
    draft.ask(std::string(pairs[i].second), {number}, depth);
  }
}

void plant_keys(Dice& dice, Draft& draft) {
  const auto words = dice.shuffled(kWords);
  for (int i = 0; i < kQuestions; ++i) {
    const std::string name = fmt::format("{}-{}", words[i], words[kQuestions + i]);
    const std::string number = dice.number();
    const std::string decoy = dice.number();
    const double depth = dice.depth(i, kQuestions);
    draft.plant(depth, fmt::format("The magic number for {} is {}. ", name, number));
    draft.plant(dice.fraction(),
                fmt::format("The magic number for {}-{} is {}. ", words[i], words[2 * kQuestions + i], decoy));
    draft.ask(fmt::format("What is the magic number for {}?", name), {number}, depth);
  }
}

// Plants the sentences at rising depths, and returns the first depth.
double plant_in_order(Dice& dice, const std::vector<std::string>& sentences, Draft& draft) {
  std::vector<double> depths(sentences.size());
  std::ranges::generate(depths, [&] { return dice.fraction(); });
  std::ranges::sort(depths);
  for (size_t i = 0; i < sentences.size(); ++i) draft.plant(depths[i], sentences[i]);
  return depths.front();
}

// Unless the facts are numbered, a small model gives the first that it finds and stops.
void plant_values(Dice& dice, Draft& draft) {
  const auto words = dice.shuffled(kWords);
  for (const std::string_view name : std::span(words).first(kQuestions)) {
    std::vector<std::string> numbers;
    std::vector<std::string> facts;
    for (const std::string_view rank : {"first", "second", "third"}) {
      numbers.push_back(dice.number());
      facts.push_back(fmt::format("The {} lucky number of the {} is {}. ", rank, name, numbers.back()));
    }
    draft.ask(fmt::format("What are the first, second and third lucky numbers of the {}?", name), numbers,
              plant_in_order(dice, facts, draft));
  }
}

// A small model follows the link only if it is asked to name it.
void plant_variables(Dice& dice, Draft& draft) {
  const auto words = dice.shuffled(kWords);
  for (int i = 0; i < kQuestions; ++i) {
    const std::string source(words[i]);
    const std::string_view copy = words[kQuestions + i];
    const std::string number = dice.number();
    const std::vector facts = {fmt::format("The variable {} holds the number {}. ", source, number),
                               fmt::format("The variable {} is a copy of {}. ", copy, source)};
    draft.ask(fmt::format("Which variable is {} a copy of, and what number does that one hold?", copy),
              {number, source}, plant_in_order(dice, facts, draft));
  }
}

void plant_code(Dice& dice, Draft& draft) {
  const auto words = dice.shuffled(kWords);
  for (int i = 0; i < kQuestions; ++i) {
    const std::string name = fmt::format("get_{}_limit", words[i]);
    const std::string number = dice.number();
    const double depth = dice.depth(i, kQuestions);
    draft.plant(depth, fmt::format("def {}():\n    return {}\n\n\n", name, number));
    draft.ask(fmt::format("What number does the function {} return?", name), {number}, depth);
  }
  draft.filler = [&dice, words] {
    const auto word = [&] { return words[kQuestions + dice.below(words.size() - kQuestions)]; };
    const std::array names = {word(), word(), word()};
    return fmt::format(
        "def scale_{0}_by_{1}(items, {2}):\n    total = sum(item.{1} for item in items if item.{0})\n    return total "
        "* {2} + {3}\n\n\n",
        names[0], names[1], names[2], dice.below(100));
  };
}

void plant_rules(Dice& dice, Draft& draft) {
  const auto words = dice.shuffled(kWords);
  std::string system = "You are the help desk. Follow these rules.\n";
  for (int i = 0; i < kQuestions; ++i) {
    const std::string number = dice.number();
    system += fmt::format("- When asked about the {} department, give the extension {}.\n", words[i], number);
    draft.ask(fmt::format("What is the extension of the {} department?", words[i]), {number}, 0);
  }
  draft.haystack.system = system;
}

// Three words make up half of the text.
void plant_frequent(Dice& dice, Draft& draft) {
  const auto words = dice.shuffled(kWords);
  draft.filler = [&dice, words] {
    return fmt::format("{} ", words[dice.below(2) == 0 ? dice.below(3) : 3 + dice.below(words.size() - 3)]);
  };
  draft.ask("Which three words appear most often in the text above?", {words.begin(), words.begin() + 3}, 0);
}

void plant_records(Dice& dice, const TokenCounter& count, Draft& draft) {
  const auto words = dice.shuffled(kWords);
  const auto names = std::span(words).first(kChecksOfLongReply);
  Question question{.text = fmt::format("Write a JSON array that gives the serial number of each of these crates, in "
                                        "this order: {}.",
                                        fmt::join(names, ", ")),
                    .lead = fmt::format("```json\n[\n  {{\"crate\": \"{}\", \"serial\":", names.front())};
  std::string expected;
  for (const std::string_view name : names) {
    const std::string number = dice.number();
    const std::string record = fmt::format(R"({{"crate": "{}", "serial": {}}})", name, number);
    const double depth = dice.fraction();
    draft.plant(depth, fmt::format("The {} crate has the serial number {}. ", name, number));
    question.checks.push_back({.answers = {record}, .match = Match::phrase, .depth = depth});
    expected += fmt::format("  {},\n", record);
  }
  draft.ask_at_length(std::move(question), expected, count);
}

// Each step adds to the result of any earlier one, which stands nowhere but in the reply.
void plant_reasoning(Dice& dice, int tokens, const TokenCounter& count, Draft& draft) {
  constexpr size_t kGivenValues = 4;
  constexpr size_t kWorkedSteps = 8;  // in the lead, with those
  std::vector<size_t> values;
  std::vector<std::string> worked;
  std::string sheet;
  for (int used = 0; values.size() < kWorkedSteps + kChecksOfLongReply || used < tokens * 9 / 20;) {
    std::string step = fmt::format("v{} = ", values.size() + 1);
    if (values.size() < kGivenValues) {
      step += std::to_string(values.emplace_back(10 + dice.below(50)));
      worked.push_back(step + ".\n");
    } else {
      const size_t source = dice.below(values.size());
      const size_t term = 1 + dice.below(9);
      step += fmt::format("v{} + {}", source + 1, term);
      values.push_back(values[source] + term);
      worked.push_back(fmt::format("{} = {} + {} = {}.\n", step, values[source], term, values.back()));
    }
    sheet += step + "\n";
    used += count(worked.back());
  }
  draft.plant(0, fmt::format("Worksheet:\n{}\n", sheet));
  Question question{
      .text = fmt::format("Work out every line of the worksheet, from v1 to v{}. Leave none out.", worked.size()),
      .lead = fmt::format("{}v{} =", fmt::join(std::span(worked).first(kWorkedSteps), ""), kWorkedSteps + 1)};
  for (size_t i = 1; i <= kChecksOfLongReply; ++i) {
    const size_t step = kWorkedSteps + i * (worked.size() - kWorkedSteps) / kChecksOfLongReply - 1;
    question.checks.push_back({.answers = {worked[step]}, .match = Match::phrase});
  }
  draft.ask_at_length(std::move(question), fmt::format("{}", fmt::join(worked, "")), count);
}

std::string generated_function(Dice& dice) {
  constexpr std::array<std::string_view, 5> kStatements = {
      "    {0} = {1}.{2}({3})\n", "    if {0} > {3}:\n        {1}.append({2})\n", "    {0}[\"{1}\"] = {2} * {3}\n",
      "    for {0} in {1}:\n        {2} += {0} % {3}\n", "    {0}, {1} = divmod({2}, {3})\n"};
  const auto line = [&](std::string_view pattern) {
    const auto words = dice.shuffled(kWords);
    return fmt::format(fmt::runtime(pattern), words[0], words[1], words[2], 2 + dice.below(98));
  };
  std::string text = line("def {0}_{1}({2}, limit={3}):\n");
  for (size_t left = 3 + dice.below(5); left > 0; --left) text += line(kStatements[dice.below(kStatements.size())]);
  return text + line("    return {0}\n\n\n");
}

constexpr size_t kLeadBytes = 80;  // at least, and at most twice that
constexpr size_t kQuotedBytes = 160;

void fill_with_code(Dice& dice, const std::vector<std::string>& lines, Draft& draft) {
  draft.haystack.reserved_tokens = kQuotedBytes;
  draft.filler = [&dice, &lines, first = dice.below(lines.size() + 1), used = size_t{0}]() mutable {
    return used < lines.size() ? lines[(first + used++) % lines.size()] : generated_function(dice);
  };
}

// The start of a passage, if no other has the same. It ends before a space, where every tokenizer would cut too.
std::optional<std::string_view> lead_at(std::string_view document, size_t begin) {
  for (size_t size = kLeadBytes; size < 2 * kLeadBytes && begin + size + kQuotedBytes <= document.size(); ++size) {
    const std::string_view lead = document.substr(begin, size);
    if (document[begin + size] != ' ' || std::isalnum(static_cast<unsigned char>(lead.back())) == 0) continue;
    return document.find(lead) == document.rfind(lead) ? std::optional(lead) : std::nullopt;
  }
  return {};
}

// A long document is slow to prefill, so it carries more questions.
void ask_for_quotes(Dice& dice, int tokens, Haystack& haystack) {
  constexpr int kTokensPerQuote = 1000;
  const std::string& document = haystack.document;
  const auto size = static_cast<double>(document.size());
  const int quotes = std::clamp(tokens / kTokensPerQuote, kQuestions, 4 * kQuestions);
  size_t line_end = 0;
  for (int i = 0; i < quotes; ++i) {
    std::optional<std::string_view> lead;
    line_end = std::max(line_end, static_cast<size_t>(dice.depth(i, quotes) * size));
    while (!lead && (line_end = document.find('\n', line_end + 1)) != std::string::npos)
      lead = lead_at(document, line_end + 1);
    if (!lead) return;
    const std::string passage = "```\n" + document.substr(line_end + 1, lead->size() + kQuotedBytes);
    haystack.questions.push_back(
        {.text = "Copy out a long passage of the code above, letter for letter.",
         .checks = {{.answers = {passage}, .match = Match::opening, .depth = static_cast<double>(line_end) / size}},
         .max_tokens = kQuotedBytes,
         .lead = passage.substr(0, passage.size() - kQuotedBytes)});
  }
}

Haystack fill(Draft draft, int tokens, const TokenCounter& count) {
  int room = tokens - draft.haystack.reserved_tokens - count(draft.haystack.system.value_or(""));
  for (const auto& [depth, text] : draft.planted) room -= count(text);
  std::sort(draft.planted.begin(), draft.planted.end());
  auto next = draft.planted.begin();
  std::string& document = draft.haystack.document;
  for (int filled = 0;;) {
    for (; next != draft.planted.end() && next->first * room <= filled; ++next) document += next->second;
    // A space at the end of a piece joins the next piece's first token, so it is counted there.
    const std::string piece = draft.filler();
    filled += std::max(1, count(piece.ends_with(' ') ? ' ' + piece.substr(0, piece.size() - 1) : piece));
    if (filled > room) break;
    document += piece;
  }
  for (; next != draft.planted.end(); ++next) document += next->second;
  return std::move(draft.haystack);
}

Haystack make_within(Task task, int tokens, const Filler& filler, const TokenCounter& count, uint64_t seed) {
  Dice dice(seed);
  Draft draft{.filler = [&sentences = filler.sentences, at = dice.below(filler.sentences.size())]() mutable {
    return sentences[at++ % sentences.size()];
  }};
  switch (task) {
    case Task::needle:
    case Task::follow_up:
      plant_needles(dice, task == Task::follow_up, draft);
      break;
    case Task::keys:
      plant_keys(dice, draft);
      break;
    case Task::values:
      plant_values(dice, draft);
      break;
    case Task::variables:
      plant_variables(dice, draft);
      break;
    case Task::code:
      plant_code(dice, draft);
      break;
    case Task::rule:
      plant_rules(dice, draft);
      break;
    case Task::frequent:
      plant_frequent(dice, draft);
      break;
    case Task::paraphrase:
      plant_paraphrases(dice, draft);
      break;
    case Task::quote:
      fill_with_code(dice, filler.code_lines, draft);
      break;
    case Task::records:
      plant_records(dice, count, draft);
      break;
    case Task::reasoning:
      plant_reasoning(dice, tokens, count, draft);
      break;
  }
  Haystack haystack = fill(std::move(draft), tokens, count);
  if (task == Task::quote) ask_for_quotes(dice, tokens, haystack);
  return haystack;
}

}  // namespace

std::vector<std::string> split_sentences(std::string_view text) {
  std::vector<std::string> sentences(1);
  for (const char c : text) {
    std::string& last = sentences.back();
    const bool space = std::isspace(static_cast<unsigned char>(c)) != 0;
    // Text without spaces is cut too, between characters.
    if (!space && last.size() > 2 * kLongestSentence && (c & 0xc0) != 0x80)
      sentences.emplace_back(1, c);
    else if (!space)
      last += c;
    else if (!last.empty() && !last.ends_with(' ')) {
      last += ' ';
      if (last.ends_with(". ") || last.size() > kLongestSentence) sentences.emplace_back();
    }
  }
  if (sentences.back().empty()) sentences.pop_back();
  return sentences;
}

std::vector<std::string> split_lines(std::string_view text) {
  std::vector<std::string> lines;
  std::istringstream stream{std::string(text)};
  for (std::string line; std::getline(stream, line);) lines.push_back(line + '\n');
  return lines;
}

uint64_t haystack_seed(uint64_t run_seed, Task task, int length, int index) {
  return ((run_seed * 1000003 + length) * 1009 + index) * kSeedsPerHaystack + static_cast<uint64_t>(task);
}

// Pieces are counted one by one, and some tokenizers make more of them together.
Haystack make_haystack(Task task, int tokens, const Filler& filler, const TokenCounter& count, uint64_t seed) {
  for (int room = tokens;;) {
    Haystack haystack = make_within(task, room, filler, count, seed);
    const int excess = count(haystack.system.value_or("") + haystack.document) + haystack.reserved_tokens - tokens;
    if (excess <= 0 || room <= 0) return haystack;
    room -= ceil_div(excess, 2);
  }
}

}  // namespace tidepool::eval

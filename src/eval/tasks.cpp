#include "eval/tasks.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <random>
#include <span>
#include <utility>

#include "base/arithmetic.h"

namespace tidepool::eval {
namespace {

constexpr int kQuestions = 10;
constexpr size_t kLongestSentence = 400;  // bytes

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
  void ask(Question question) { haystack.questions.push_back(std::move(question)); }
};

void plant_needles(Dice& dice, bool after_another, Draft& draft) {
  const auto subjects = dice.shuffled(kSubjects);
  const auto question = [&](int i) { return fmt::format("What is the {}?", subjects[i % kQuestions]); };
  for (int i = 0; i < kQuestions; ++i) {
    const std::string number = dice.number();
    const double depth = dice.depth(i, kQuestions);
    draft.plant(depth, fmt::format("The {} is {}. ", subjects[i], number));
    draft.ask(
        {question(i), {number}, depth, after_another ? std::optional(question(i + kQuestions / 2)) : std::nullopt});
  }
}

void plant_paraphrases(Dice& dice, Draft& draft) {
  const auto pairs = dice.shuffled(kParaphrases);
  for (int i = 0; i < kQuestions; ++i) {
    const std::string number = dice.number();
    const double depth = dice.depth(i, kQuestions);
    draft.plant(depth, fmt::format(fmt::runtime(pairs[i].first), number));
    draft.ask({std::string(pairs[i].second), {number}, depth});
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
    draft.ask({fmt::format("What is the magic number for {}?", name), {number}, depth});
  }
}

// Plants three sentences at rising depths, and returns the first depth.
double plant_three(Dice& dice, const std::array<std::string, 3>& sentences, Draft& draft) {
  std::array depths = {dice.fraction(), dice.fraction(), dice.fraction()};
  std::sort(depths.begin(), depths.end());
  for (size_t i = 0; i < sentences.size(); ++i) draft.plant(depths[i], sentences[i]);
  return depths[0];
}

void plant_values(Dice& dice, Draft& draft) {
  const auto words = dice.shuffled(kWords);
  for (const std::string_view name : std::span(words).first(kQuestions / 2)) {
    const std::vector numbers = {dice.number(), dice.number(), dice.number()};
    const auto fact = [&](int i) {
      return fmt::format("One of the lucky numbers of the {} is {}. ", name, numbers[i]);
    };
    draft.ask({fmt::format("What are all three lucky numbers of the {}?", name), numbers,
               plant_three(dice, {fact(0), fact(1), fact(2)}, draft)});
  }
}

void plant_variables(Dice& dice, Draft& draft) {
  const auto words = dice.shuffled(kWords);
  for (size_t first = 0; first < size_t{3} * kQuestions / 2; first += 3) {
    const std::string number = dice.number();
    const auto set = [&](size_t link) {
      return fmt::format("Set {} = {}. ", words[first + link], link == 0 ? number : words[first + link - 1]);
    };
    draft.ask({fmt::format("Following the assignments, what number does {} hold?", words[first + 2]),
               {number},
               plant_three(dice, {set(0), set(1), set(2)}, draft)});
  }
}

void plant_code(Dice& dice, Draft& draft) {
  const auto words = dice.shuffled(kWords);
  for (int i = 0; i < kQuestions; ++i) {
    const std::string name = fmt::format("get_{}_limit", words[i]);
    const std::string number = dice.number();
    const double depth = dice.depth(i, kQuestions);
    draft.plant(depth, fmt::format("def {}():\n    return {}\n\n\n", name, number));
    draft.ask({fmt::format("What number does the function {} return?", name), {number}, depth});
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
    draft.ask({fmt::format("What is the extension of the {} department?", words[i]), {number}});
  }
  draft.haystack.system = system;
}

// Three words make up half of the text.
void plant_frequent(Dice& dice, Draft& draft) {
  const auto words = dice.shuffled(kWords);
  draft.filler = [&dice, words] {
    return fmt::format("{} ", words[dice.below(2) == 0 ? dice.below(3) : 3 + dice.below(words.size() - 3)]);
  };
  draft.ask({"Which three words appear most often in the text above?", {words.begin(), words.begin() + 3}});
}

Haystack fill(Draft draft, int tokens, const TokenCounter& count) {
  int room = tokens - count(draft.haystack.system.value_or(""));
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

bool separates_thousands(std::string_view text, size_t at) {
  constexpr std::string_view kDigits = "0123456789";
  return text[at] == ',' && at > 0 && kDigits.find(text[at - 1]) != std::string_view::npos &&
         std::min(text.find_first_not_of(kDigits, at + 1), text.size()) == at + 4;
}

Haystack make_within(Task task, int tokens, const std::vector<std::string>& sentences, const TokenCounter& count,
                     uint64_t seed) {
  Dice dice(seed);
  Draft draft{.filler = [&sentences, at = dice.below(sentences.size())]() mutable {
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
  }
  return fill(std::move(draft), tokens, count);
}

}  // namespace

bool Question::answered_by(std::string_view reply) const {
  std::vector<std::string> words(1);
  for (size_t at = 0; at < reply.size(); ++at) {
    const auto c = static_cast<unsigned char>(reply[at]);
    if (separates_thousands(reply, at)) continue;
    if (std::isalnum(c) != 0) {
      words.back() += static_cast<char>(std::tolower(c));
    } else {
      words.emplace_back();
    }
  }
  return std::all_of(answers.begin(), answers.end(), [&](const std::string& answer) {
    return std::find(words.begin(), words.end(), answer) != words.end();
  });
}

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

// Pieces are counted one by one, and some tokenizers make more of them together.
Haystack make_haystack(Task task, int tokens, const std::vector<std::string>& sentences, const TokenCounter& count,
                       uint64_t seed) {
  for (int room = tokens;;) {
    Haystack haystack = make_within(task, room, sentences, count, seed);
    const int excess = count(haystack.system.value_or("") + haystack.document) - tokens;
    if (excess <= 0 || room <= 0) return haystack;
    room -= ceil_div(excess, 2);
  }
}

}  // namespace tidepool::eval

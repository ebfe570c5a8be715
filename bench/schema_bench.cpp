// Writes replies under schemas as a wayward model would, and times their masks. bench/schemas.py drives it.
//
//   schema_bench MODEL < jobs > results
//
// Only the model's tokenizer is used. A job is a line {"schema": TEXT, "wanted": [TEXT...], "syntax": NUMBER}. With a
// CallSyntax, the schema is that of a forced tool `f`. A reply follows its wanted text as far as the masks allow, and
// goes on at random from there.

#include <ctime>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>

#include "base/error.h"
#include "base/json.h"
#include "format/checkpoint.h"
#include "text/reply/grammar.h"
#include "text/reply/reply_parser.h"
#include "text/unicode.h"

namespace tidepool {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kMostRandomTokens = 600;

// Of the processor, so that other work on the machine does not count.
double microseconds() { return 1e6 * static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

class Writer {
 public:
  explicit Writer(const Tokenizer& tokenizer) : tokenizer_(tokenizer), mask_((tokenizer.size() + 31) / 32) {
    for (Token token = 0; token < tokenizer.size(); ++token) {
      const std::string_view piece = tokenizer.piece(token);
      if (piece.size() != 1) continue;
      bytes_.push_back(token);
      if (std::string_view("\"]},:<>/|").find(piece) != std::string_view::npos) closers_.push_back(token);
    }
  }

  // The masks are timed while it follows the wanted text.
  Json write(GrammarWalk walk, const AnswerForm& form, const std::string& wanted) {
    std::vector<Token> script = tokenizer_.encode(wanted, Specials::parse);
    if (!script.empty()) script.push_back(tokenizer_.stops().front());
    std::string text;
    std::vector<double> times;
    bool follows = true;
    for (size_t at = 0, left = kMostRandomTokens; left > 0; ++at) {
      const double start = microseconds();
      walk.allowed(mask_);
      const double masked = microseconds() - start;
      follows = follows && at < script.size() && allows(script[at]);
      const Token token = follows ? script[at] : pick();
      if (tokenizer_.ends_generation(token)) return finish(walk, form, text, follows, times);
      const double picked = microseconds();
      walk.accept(token);
      follows ? times.push_back(masked + microseconds() - picked) : void(--left);
      text += tokenizer_.piece(token);
    }
    return {{"text", text}, {"complete", false}, {"followed", false}, {"mask_us", times}};
  }

 private:
  bool allows(Token token) const { return (mask_[token / 32] >> token % 32 & 1) != 0; }

  // It likes to close what is open, or few replies would end.
  Token pick() {
    if (allows(tokenizer_.stops().front())) return tokenizer_.stops().front();
    std::vector<Token> options;
    const auto offer = [&](const std::vector<Token>& tokens) {
      if (!options.empty() || random_() % 4 == 0) return;
      std::ranges::copy_if(tokens, std::back_inserter(options),
                           [&](Token token) { return allows(token) && tokenizer_.piece(token).front() > ' '; });
    };
    offer(closers_);
    offer(bytes_);
    if (!options.empty()) return options[random_() % options.size()];
    size_t word = random_() % mask_.size();
    while (mask_[word] == 0) word = (word + 1) % mask_.size();
    for (;;) {
      if (const auto token = static_cast<Token>(word * 32 + random_() % 32); allows(token)) return token;
    }
  }

  static Json finish(const GrammarWalk& walk, const AnswerForm& form, const std::string& text, bool followed,
                     const std::vector<double>& times) {
    std::string value = text;
    if (!form.tools.empty()) {
      ReplyParser parser(
          {.start = ReplyParser::Start::answer, .syntax = form.syntax, .tools = form.tools, .one_call = true});
      ReplyPieces pieces = parser.push(repair_utf8(text));
      if (!parser.ended()) std::ranges::move(parser.finish(true), std::back_inserter(pieces));
      value.clear();
      for (const ReplyPiece& piece : pieces) value += piece.kind == ReplyPiece::Kind::arguments ? piece.text : "";
    }
    const bool complete = walk.keeps(value, std::vector<GrammarWalk::Call>(form.tools.size(), {"f", value}));
    return {{"text", text}, {"value", value}, {"complete", complete}, {"followed", followed}, {"mask_us", times}};
  }

  const Tokenizer& tokenizer_;
  std::vector<uint32_t> mask_;
  std::vector<Token> bytes_;
  std::vector<Token> closers_;
  std::mt19937 random_;
};

Json run(const Json& job, Grammars& grammars, Writer& writer) {
  AnswerForm form{.one_call = true};
  if (job.contains("syntax")) {
    form.tools = {{.name = "f", .parameters = job.at("schema")}};
    form.calls = AnswerForm::Calls::required;
    form.syntax = job["syntax"];
  } else {
    form.schema = job.at("schema");
  }
  try {
    const double start = microseconds();
    const std::optional<GrammarWalk> walk = grammars.walk(form);
    Json result = {{"compile_us", microseconds() - start}, {"replies", Json::array()}};
    for (const Json& wanted : job.at("wanted")) result["replies"].push_back(writer.write(*walk, form, wanted));
    return result;
  } catch (const Error& error) {
    return {{"refused", error.what()}};
  }
}

}  // namespace
}  // namespace tidepool

int main(int argc, char** argv) {
  using namespace tidepool;
  if (argc != 2) return std::cerr << "usage: schema_bench MODEL < jobs\n", 2;
  const Tokenizer tokenizer(Checkpoint::open(argv[1]));
  Grammars grammars(tokenizer, tokenizer.size());
  Writer writer(tokenizer);
  run({{"schema", "{}"}, {"wanted", {R"("warm")"}}}, grammars, writer);
  for (std::string line; std::getline(std::cin, line);)
    std::cout << dump(run(Json::parse(line), grammars, writer)) << std::endl;
}

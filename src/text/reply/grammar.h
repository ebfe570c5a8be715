#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "text/reply/syntax.h"
#include "text/tokenizer.h"

// Holds an answer to a schema or to the syntax of calls, through XGrammar.
namespace tidepool {

struct AnswerForm {
  enum class Calls : uint8_t { optional, forbidden, required };

  std::optional<std::string> schema;   // the text of a JSON schema, for an answer that is no call
  std::optional<std::string> grammar;  // GBNF for the whole answer, which leaves no room for a schema or a call
  std::vector<Tool> tools;             // those that may be called
  Calls calls = Calls::optional;
  bool one_call = false;
  CallSyntax syntax = CallSyntax::tagged_json;
};

// One answer's way through a grammar. A copy goes on by itself.
class GrammarWalk {
 public:
  GrammarWalk(const GrammarWalk& other);
  ~GrammarWalk();

  // Sets bit t % 32 of word t / 32 for each token t that may come next, and clears the others.
  void allowed(std::span<uint32_t> bits);
  void accept(Token token);

 private:
  friend class Grammars;
  struct Matcher;

  explicit GrammarWalk(std::unique_ptr<Matcher> matcher);

  std::unique_ptr<Matcher> matcher_;
};

// Compiles and remembers the grammars of one model. Any thread may use it.
class Grammars {
 public:
  Grammars(Tokenizer tokenizer, int logits);
  ~Grammars();

  // Empty if the form allows anything. Throws Error if a schema or grammar cannot be used.
  std::optional<GrammarWalk> walk(const AnswerForm& form);

 private:
  struct Compiler;

  std::unique_ptr<Compiler> compiler_;
};

}  // namespace tidepool

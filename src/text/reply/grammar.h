#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "text/reply/syntax.h"
#include "text/tokenizer.h"

// Holds an answer to a schema, to a grammar or to the syntax of calls.
namespace tidepool {

struct AnswerForm {
  enum class Calls : uint8_t { optional, forbidden, required };

  std::optional<std::string> schema;   // the text of a JSON schema, for an answer that is no call
  std::optional<std::string> grammar;  // or GBNF for it
  std::vector<Tool> tools;             // those that may be called
  Calls calls = Calls::optional;
  bool one_call = false;
  bool only_these_tools = false;  // even if none is strict and no call is required
  CallSyntax syntax = CallSyntax::tagged_json;
};

// One answer's way through a form. A copy goes on by itself.
class GrammarWalk {
 public:
  struct Call {
    std::string_view name;
    std::string_view arguments;
  };

  GrammarWalk(const GrammarWalk& other);
  ~GrammarWalk();

  // Sets bit t % 32 of word t / 32 for each token t that may come next, and clears the others. If the answer has come
  // to where nothing can make it valid, those are the tokens that end it.
  void allowed(std::span<uint32_t> bits);
  void accept(Token token);
  // Whether allowed() has found it so.
  bool stuck() const;

  // Whether the reply that was parsed from these tokens is whole and valid. Any thread may ask.
  bool keeps(std::string_view answer, std::span<const Call> calls) const;

 private:
  friend class Grammars;
  struct State;

  explicit GrammarWalk(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

// Compiles and remembers the forms of one model. Any thread may use it.
class Grammars {
 public:
  Grammars(Tokenizer tokenizer, int logits);
  ~Grammars();

  // Sorts the vocabulary, which the first schema would otherwise wait for.
  void prepare();
  // Empty if the form allows anything. Throws Error if a schema or grammar cannot be used.
  std::optional<GrammarWalk> walk(const AnswerForm& form);

 private:
  class Compiler;

  std::unique_ptr<Compiler> compiler_;
};

}  // namespace tidepool

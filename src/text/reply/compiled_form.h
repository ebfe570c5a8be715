#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "text/reply/grammar.h"
#include "text/schema/masker.h"

namespace tidepool {

// The schemas and the markup of a form, ready to be followed. All answers of that form share it, from any thread.
class CompiledForm {
 public:
  // Throws Error if a schema is malformed or admits nothing.
  CompiledForm(AnswerForm form, std::shared_ptr<const schema::Vocabulary> vocabulary);

  const schema::Matcher& start() const { return *start_; }
  void add_allowed(schema::Matcher& matcher, std::span<uint32_t> allowed);
  void accept(schema::Matcher& matcher, Token token);
  bool keeps(std::string_view answer, std::span<const GrammarWalk::Call> calls) const;

 private:
  AnswerForm form_;
  std::shared_ptr<const schema::Vocabulary> vocabulary_;
  std::optional<schema::Document> answer_;
  std::deque<schema::Document> arguments_;  // of each tool
  schema::Layout layout_;
  std::optional<schema::Matcher> start_;

  std::mutex mutex_;  // for the next two, which grow as they are used
  schema::Shapes shapes_;
  schema::Masker masker_;
};

}  // namespace tidepool

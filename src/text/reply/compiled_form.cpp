#include "text/reply/compiled_form.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/json_parser.h"
#include "base/printable.h"
#include "text/reply/answer_layout.h"
#include "text/schema/validator.h"

namespace tidepool {
namespace {

constexpr int64_t kMostValidationSteps = 20'000'000;  // enough for the longest reply, and under a second

bool follows(const schema::Document& document, std::string_view text) {
  const std::optional<schema::Json> value = try_parse_json<schema::Json>(text);
  int64_t steps = kMostValidationSteps;
  return value && schema::is_valid({&document.root()}, *value, steps);
}

}  // namespace

CompiledForm::CompiledForm(AnswerForm form, std::shared_ptr<const schema::Vocabulary> vocabulary)
    : form_(std::move(form)), vocabulary_(std::move(vocabulary)), masker_(*vocabulary_) {
  const auto compile = [](const std::string& whose, const auto& read) {
    try {
      const schema::Choices& choices = read();
      if (choices.empty()) fail("no value follows it");
      return &choices;
    } catch (const Error& error) {
      fail("the schema{} cannot be enforced: {}", whose, error.what());
    }
  };
  size_t pattern_bytes = 0;
  const schema::Choices* answer = nullptr;
  if (form_.schema)
    answer = compile(
        "", [&]() -> auto& { return shapes_.of({&answer_.emplace(*form_.schema, pattern_bytes).root()}); });
  std::vector<const schema::Choices*> arguments;
  if (form_.calls == AnswerForm::Calls::forbidden) form_.tools.clear();
  for (const Tool& tool : form_.tools) {
    arguments.push_back(compile(
        fmt::format(" of '{}'", printable(tool.name)), [&]() -> auto& {
          const bool typed = tool.strict || form_.calls == AnswerForm::Calls::required;
          return shapes_.of_arguments(
              arguments_.emplace_back(typed ? std::string_view(tool.parameters) : "true", pattern_bytes).root());
        }));
  }
  layout_ = lay_out(form_, answer, arguments);
  start_.emplace(layout_, shapes_);
}

void CompiledForm::add_allowed(schema::Matcher& matcher, std::span<uint32_t> allowed) {
  const std::lock_guard lock(mutex_);
  masker_.add_allowed(matcher, allowed);
}

void CompiledForm::accept(schema::Matcher& matcher, Token token) {
  const std::lock_guard lock(mutex_);
  matcher.accept(vocabulary_->piece(token));
}

bool CompiledForm::keeps(std::string_view answer, std::span<const GrammarWalk::Call> calls) const {
  if (calls.empty()) return form_.calls != AnswerForm::Calls::required && (!answer_ || follows(*answer_, answer));
  return std::ranges::all_of(calls, [&](const GrammarWalk::Call& call) {
    const auto tool = std::ranges::find(form_.tools, call.name, &Tool::name);
    return tool != form_.tools.end() && follows(arguments_[tool - form_.tools.begin()], call.arguments);
  });
}

}  // namespace tidepool

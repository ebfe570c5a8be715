#include "cli/commands.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "base/error.h"
#include "service/plan_report.h"

namespace tidepool::cli {

void print(const Lines& lines) {
  for (const std::string& line : lines) fmt::print("{}\n", line);
}

service::Query query_for(const Arguments& arguments, std::string text, std::vector<size_t> file_ends) {
  const Input& input = arguments.input;
  if (input.raw && arguments.system) fail("--raw has no system message; leave out --system or --raw");
  const bool follows_files = input.text && text.size() > input.text->size();
  service::Query query{
      .layout = {.file_ends = std::move(file_ends), .question_bytes = follows_files ? input.text->size() : 0},
      .max_tokens = arguments.max_tokens,
      .prefill_next_turn = false,
      .progress = progress_for(arguments)};
  if (input.raw) {
    query.prompt = service::RawText{.text = std::move(text)};
    return query;
  }
  service::Chat chat;
  if (arguments.system) chat.messages.push_back({.role = service::Role::system, .content = *arguments.system});
  chat.messages.push_back({.role = service::Role::user, .content = std::move(text)});
  query.prompt = std::move(chat);
  return query;
}

int inspect(const Arguments& arguments) {
  const auto [model, plan] =
      service::plan_model(Checkpoint::open(arguments.model, progress_for(arguments)), arguments.settings);
  if (arguments.json) {
    print({inspect_json(model, plan)});
  } else {
    print(describe_model(model));
    print(service::describe_plan(model, plan));
  }
  return 0;
}

int tokenize(const Arguments& arguments) {
  const std::string text = read_input(arguments.input);
  if (text.empty() && !arguments.input.text) fail("there is nothing to tokenize; give some text with -p or -f");
  const Tokenizer tokenizer(Checkpoint::open(arguments.model, progress_for(arguments)));
  const std::vector<Token> tokens = tokenizer.encode(text, arguments.input.raw ? Specials::parse : Specials::as_text);
  print({arguments.json ? tokens_json(tokens) : fmt::format("{}", fmt::join(tokens, " "))});
  return 0;
}

}  // namespace tidepool::cli

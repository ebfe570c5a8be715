#include <csignal>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/line_reader.h"
#include "cli/terminal.h"
#include "service/service.h"
#include "text/unicode.h"

namespace tidepool::cli {
namespace {

using service::Query;
using service::Service;

constexpr int kInterruptedStatus = 130;

// Prints the reply, as it is decoded or as JSON, and its summary.
service::Finished answer(const Arguments& arguments, Service& service, Query query) {
  const InterruptGuard guard;
  query.unparsed = true;
  query.cancelled = InterruptGuard::interrupted;
  // There is no reply to cut short while the scorer works, so Ctrl-C then ends the process.
  query.while_starting = [] {
    if (InterruptGuard::interrupted()) std::raise(SIGINT);
  };
  std::string text;
  service::Finished finished = service.generate(query, [&](const service::Event& event) {
    const auto* piece = std::get_if<service::UnparsedText>(&event.what);
    if (piece == nullptr) return;
    text += piece->text;
    if (!arguments.json) print_reply_text(piece->text);
  });
  // An interrupted prefill leaves its bar on the screen.
  if (query.progress) query.progress("", 1, 1);

  const Plan& plan = service.engine().plan();
  if (arguments.json) fmt::print("{}", reply_json(plan, finished.reply, text, finished.seed));
  print_reply_text("\n");
  for (const std::string& line : describe_reply(plan, finished.reply)) log_info("{}", line);
  return finished;
}

void chat(const Arguments& arguments, Service& service) {
  log_info("Ctrl-C stops a reply, /clear starts afresh, /exit or Ctrl-D leaves. End a line with \\ to add another.");
  LineReader reader;
  std::vector<service::Message> history;  // without the system message
  while (const std::optional<std::string> typed = reader.read_message()) {
    if (typed == "/exit") return;
    if (typed == "/clear") history.clear();
    if (typed == "/clear" || typed->empty()) continue;
    try {
      if (!is_utf8(*typed)) fail("the message is not UTF-8; set the terminal to UTF-8");
      Query query = query_for(arguments, unify_line_ends(*typed));
      query.prefill_next_turn = true;
      std::vector<service::Message>& messages = std::get<service::Chat>(query.prompt).messages;
      messages.insert(messages.end() - 1, history.begin(), history.end());
      // As chat clients do, it keeps the answer and not the reasoning.
      std::string said = answer(arguments, service, query).message.content;
      history.push_back(std::move(messages.back()));
      history.push_back({.role = service::Role::assistant, .content = std::move(said)});
    } catch (const Error& error) {
      if (!service.engine().healthy()) throw;
      log(LogLevel::error, fmt::format("{}. The message was not sent; /clear starts afresh.", error.what()));
    }
  }
}

}  // namespace

int run(const Arguments& arguments) {
  const bool once = arguments.input.given();
  if (arguments.input.raw && !once) fail("--raw cannot chat; give it some text with -p or -f");

  // Whatever is wrong with the input is said before the weights load.
  std::vector<size_t> file_ends;
  const std::string text = read_input(arguments.input, &file_ends);
  const Query query = query_for(arguments, text, std::move(file_ends));
  service::PreparedModel prepared = service::prepare(arguments, progress_for(arguments));
  if (once && text.empty()) fail("the prompt is empty; give some text with -p or -f");
  if (once && arguments.settings.compression.mode == Compression::off) {
    prepared.check(query.prompt);
  } else {
    prepared.renderer.render(query_for(arguments, "").prompt);  // which tries the template
  }

  const std::unique_ptr<Service> service = service::load(std::move(prepared), progress_for(arguments));
  try {
    if (once) return answer(arguments, *service, query).reply.finish == Finish::cancelled ? kInterruptedStatus : 0;
    chat(arguments, *service);
    return 0;
  } catch (const Error&) {
    if (service->engine().healthy()) throw;
    return 1;  // the engine has logged why
  }
}

}  // namespace tidepool::cli

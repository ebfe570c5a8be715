#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/conversation.h"
#include "cli/line_reader.h"
#include "cli/terminal.h"
#include "text/text_file.h"
#include "text/text_stream.h"

namespace tidepool::cli {
namespace {

constexpr int kInterruptedStatus = 130;

struct Answer {
  std::string text;
  Finish finish;
};

// Prints the reply, as it is written or as JSON, and its summary.
Answer answer(const Arguments& arguments, Engine& engine, const Tokenizer& tokenizer, Request request) {
  std::string text;
  const auto write = [&](const std::string& piece) {
    text += piece;
    if (!arguments.json) print_reply_text(piece);
  };
  TextStream stream(tokenizer, arguments.input.raw ? TextStream::Start::continuation : TextStream::Start::new_text);
  const InterruptGuard guard;
  request.progress = progress_for(arguments);
  request.on_token = [&](Token token) { write(stream.push(token)); };
  request.cancelled = InterruptGuard::interrupted;
  const Reply reply = engine.generate(request);
  request.progress = {};
  write(stream.flush());

  if (arguments.json) fmt::print("{}", reply_json(engine.plan(), reply, text, request.sampling.seed));
  print_reply_text("\n");
  for (const std::string& line : describe_reply(engine.plan(), reply)) log_info("{}", line);
  return {text, reply.finish};
}

void chat(const Arguments& arguments, Engine& engine, Conversation& conversation,
          std::optional<Compressor>& compressor) {
  log_info("Ctrl-C stops a reply, /clear starts afresh, /exit or Ctrl-D leaves. End a line with \\ to add another.");
  LineReader reader;
  while (const std::optional<std::string> typed = reader.read_message()) {
    if (typed == "/exit") return;
    if (typed == "/clear") conversation.clear();
    if (typed == "/clear" || typed->empty()) continue;
    std::string message;
    Request request;
    try {
      message = decode_text(*typed, "the message");
      request = compressor ? conversation.request_for(message, *compressor, {.progress = progress_for(arguments)})
                           : conversation.request_for(message);
      check_prompt(engine.runner().model(), engine.plan(), request.prompt);
    } catch (const Error& error) {
      log(LogLevel::error, fmt::format("{}. The message was not sent; /clear starts afresh.", error.what()));
      continue;
    }
    Answer reply = answer(arguments, engine, conversation.tokenizer(), std::move(request));
    conversation.add_turn(std::move(message), std::move(reply.text));
  }
}

}  // namespace

int run(const Arguments& arguments) {
  const bool once = arguments.input.given();
  if (arguments.input.raw && !once) fail("--raw cannot chat; give it some text with -p or -f");
  check_input(arguments);

  // Whatever is wrong with the input should be said before the weights load.
  std::vector<size_t> file_ends;
  const std::string text = read_input(arguments.input, &file_ends);
  const Checkpoint checkpoint = Checkpoint::open(arguments.model, progress_for(arguments));
  PlannedModel planned = plan_model(checkpoint, arguments.settings, progress_for(arguments));
  Conversation conversation(arguments, checkpoint);
  if (once && text.empty()) fail("the prompt is empty; give some text with -p or -f");
  const bool compresses = arguments.settings.compression.mode != Compression::off;
  Request first = conversation.request_for(compresses ? "" : text);
  if (once && !compresses) check_prompt(planned.model, planned.plan, first.prompt);

  announce(planned);
  Engine engine(std::move(planned.model), conversation.tokenizer(), planned.plan, progress_for(arguments));
  log_info("device   {}", engine.device_name());
  std::optional<Compressor> compressor;
  if (compresses) compressor.emplace(engine);
  if (!once) {
    chat(arguments, engine, conversation, compressor);
    return 0;
  }
  if (compresses) first = conversation.request_for(text, *compressor, {.progress = progress_for(arguments)});
  if (engine.runner().stateful() && arguments.settings.cache.folder && !first.compressed.any())
    conversation.mark_files(text, file_ends, first);
  return answer(arguments, engine, conversation.tokenizer(), std::move(first)).finish == Finish::cancelled
             ? kInterruptedStatus
             : 0;
}

}  // namespace tidepool::cli

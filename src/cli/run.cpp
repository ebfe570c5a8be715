#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/line_reader.h"
#include "cli/terminal.h"
#include "engine/chat_request.h"
#include "text/text_file.h"
#include "text/text_stream.h"

namespace tidepool::cli {
namespace {

constexpr int kInterruptedStatus = 130;
constexpr size_t kMostMarkedFiles = 32;  // each costs a pass of the tokenizer

// The messages so far, and the requests that they make.
class Conversation {
 public:
  Conversation(const Arguments& arguments, const Checkpoint& checkpoint)
      : arguments_(arguments),
        sampling_(with_defaults(arguments.sampling, recommended_sampling(checkpoint))),
        tokenizer_(checkpoint),
        template_(checkpoint) {
    clear();
  }

  const Tokenizer& tokenizer() const { return tokenizer_; }

  void clear() {
    messages_.clear();
    if (arguments_.system) messages_.push_back({"system", *arguments_.system});
  }

  Request request_for(const std::string& message) const {
    Request request = arguments_.input.raw ? Request{tokenizer_.with_bos(tokenizer_.encode(message, Specials::parse))}
                                           : templated(message);
    request.max_tokens = arguments_.max_tokens;
    request.sampling = sampling_;
    return request;
  }

  // So that a later process, with another question or other last files, can resume from there.
  void mark_files(const std::string& text, std::span<const size_t> file_ends, Request& request) const {
    for (const size_t end : file_ends.last(std::min(file_ends.size(), kMostMarkedFiles))) {
      // Less two, as what follows may change how the file's last characters are cut.
      request.stable_tokens = std::max(0, shared_prefix(request.prompt, request_for(text.substr(0, end)).prompt) - 2);
      request.borders.push_back(request.stable_tokens);
    }
  }

  void add_turn(std::string message, std::string answer) {
    messages_.push_back({"user", std::move(message)});
    messages_.push_back({"assistant", std::move(answer)});
  }

 private:
  Request templated(const std::string& message) const {
    std::vector<ChatMessage> messages = messages_;
    messages.push_back({"user", message});
    Request request = chat_request(tokenizer_, template_, messages, arguments_.thinking);
    // Templates may write an earlier turn's opening differently, as when they drop its reasoning.
    if (!arguments_.input.given()) {
      request.stable_tokens =
          shared_prefix(request.prompt, chat_prompt(tokenizer_, template_, messages, {false, arguments_.thinking}));
    }
    return request;
  }

  const Arguments& arguments_;
  Sampling sampling_;
  Tokenizer tokenizer_;
  ChatTemplate template_;
  std::vector<ChatMessage> messages_;
};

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

void chat(const Arguments& arguments, Engine& engine, Conversation& conversation) {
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
      request = conversation.request_for(message);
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
  if (arguments.input.raw && arguments.system) fail("--raw has no system message; leave out --system or --raw");

  // Whatever is wrong with the input should be said before the weights load.
  std::vector<size_t> file_ends;
  const std::string text = read_input(arguments.input, &file_ends);
  const Checkpoint checkpoint = Checkpoint::open(arguments.model, progress_for(arguments));
  PlannedModel planned = plan_model(checkpoint, arguments.settings, progress_for(arguments));
  Conversation conversation(arguments, checkpoint);
  if (once && text.empty()) fail("the prompt is empty; give some text with -p or -f");
  Request first = conversation.request_for(text);
  if (once) check_prompt(planned.model, planned.plan, first.prompt);
  if (planned.model.recurrent() && arguments.settings.cache.folder) conversation.mark_files(text, file_ends, first);

  announce(planned);
  Engine engine(std::move(planned.model), conversation.tokenizer(), planned.plan, progress_for(arguments));
  log_info("device   {}", engine.device().name());
  if (!once) {
    chat(arguments, engine, conversation);
    return 0;
  }
  return answer(arguments, engine, conversation.tokenizer(), std::move(first)).finish == Finish::cancelled
             ? kInterruptedStatus
             : 0;
}

}  // namespace tidepool::cli

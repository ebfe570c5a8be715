#include "service/stream.h"

#include <condition_variable>
#include <mutex>
#include <utility>

#include "base/log.h"
#include "service/random_id.h"

namespace tidepool::service {

struct Stream::Posted {
  int choice;
  std::variant<Started, Token, Logprobs, std::vector<float>, Reply> what;
};

struct Stream::Mailbox {
  void add(Posted item) {
    const std::lock_guard lock(mutex);
    items.push_back(std::move(item));
  }

  void raise(bool& flag) {
    {
      const std::lock_guard lock(mutex);
      flag = true;
    }
    arrived.notify_one();
  }

  std::mutex mutex;
  std::condition_variable arrived;
  std::vector<Posted> items;
  bool interrupted = false;
  bool lost_an_end = false;  // for lack of memory
};

struct Stream::Choice {
  // A broken call, or a reply that breaks its schema, ends as one that was cut short, which no client acts on.
  Ending ending(Finish finish) const {
    if (finish != Finish::stop && !parser.ended())
      return finish == Finish::cancelled ? Ending::cancelled : Ending::length;
    if (parser.broken() || (constraint && !constraint->kept(message))) return Ending::length;
    return parser.stop_string() ? Ending::stop_string : message.calls.empty() ? Ending::stop : Ending::tool_calls;
  }

  TextStream text;
  ReplyParser parser;
  std::shared_ptr<ReplyConstraint> constraint;
  std::shared_ptr<std::atomic<bool>> cancelled = std::make_shared<std::atomic<bool>>(false);
  Finished finished;
  size_t tokens = 0;  // that count; the engine may write a few more before it hears of a stop string
  std::vector<TokenLogprobs> unsent_logprobs;
  Message message{Role::assistant};
  int moved_tokens = 0;
  bool reports_unparsed = false;
  bool delivered = false;  // to its end, however that came
};

Stream::Stream(Tokenizer tokenizer, int prompt_tokens)
    : tokenizer_(std::move(tokenizer)), prompt_tokens_(prompt_tokens), mailbox_(std::make_shared<Mailbox>()) {}

Stream::~Stream() {
  for (const auto& choice : choices_) *choice->cancelled = true;
  try {
    if (!on_complete_reply_ || !choices_.front()->delivered) return;
    Choice& first = *choices_.front();
    on_complete_reply_(
        {.message = std::move(first.message), .prompt_tokens = prompt_tokens_, .moved_tokens = first.moved_tokens});
  } catch (const std::exception&) {
    log_info("a reply could not be prefilled ahead, so the next turn will prefill it");
  }
}

void Stream::add_choice(Request& request, const Query& query, ReplyParser::Options parsing,
                        std::shared_ptr<ReplyConstraint> constraint, Notifier& notifier, std::function<void()> on_end) {
  using Start = TextStream::Start;
  const auto index = static_cast<int>(choices_.size());
  const Start start = parsing.start == ReplyParser::Start::plain ? Start::continuation : Start::new_text;
  request.constraint = constraint;
  parsing.streamed = query.streamed;
  Choice& choice = *choices_.emplace_back(
      new Choice{TextStream(tokenizer_, start), ReplyParser(std::move(parsing)), std::move(constraint)});
  choice.finished.seed = request.sampling.seed;
  choice.reports_unparsed = query.unparsed;

  const auto post = [mailbox = mailbox_, index, &notifier](auto what) {
    mailbox->add({index, std::move(what)});
    notifier.wake({mailbox, &mailbox->arrived});
  };
  request.cancelled = [flag = choice.cancelled, asked = query.cancelled] { return flag->load() || (asked && asked()); };
  request.on_start = [post](int cached_tokens) { post(Started{cached_tokens}); };
  request.top_logprobs = query.top_logprobs.value_or(0);
  if (query.top_logprobs) {
    request.on_logprobs = post;
  } else {
    request.on_token = post;
  }
  request.logit_rows = query.first_logits ? 1 : 0;
  request.on_logits = [post](std::span<const float> logits) { post(std::vector(logits.begin(), logits.end())); };
  request.on_finish = [post, mailbox = mailbox_, ended = std::move(on_end)](const Reply& reply) {
    ended();
    try {
      post(reply);
    } catch (const std::bad_alloc&) {
      mailbox->raise(mailbox->lost_an_end);
    }
  };
}

std::optional<Event> Stream::next(std::chrono::milliseconds wait) {
  if (events_.empty() && !ended()) {
    std::unique_lock lock(mailbox_->mutex);
    mailbox_->arrived.wait_for(lock, wait, [&] {
      return !mailbox_->items.empty() || mailbox_->lost_an_end || std::exchange(mailbox_->interrupted, false);
    });
    if (mailbox_->lost_an_end) throw std::bad_alloc();
    std::vector<Posted> items = std::exchange(mailbox_->items, {});
    lock.unlock();
    for (auto& [index, what] : items) {
      if (const auto* started = std::get_if<Started>(&what)) events_.push_back({index, *started});
      if (const auto* token = std::get_if<Token>(&what)) take_token(index, *token, {});
      if (const auto* logprobs = std::get_if<Logprobs>(&what)) take_token(index, logprobs->chosen.token, *logprobs);
      if (auto* logits = std::get_if<std::vector<float>>(&what))
        choices_[index]->finished.first_logits = std::move(*logits);
      if (auto* reply = std::get_if<Reply>(&what)) take_end(index, std::move(*reply));
    }
  }
  if (events_.empty()) return {};
  Event event = std::move(events_.front());
  events_.pop_front();
  return event;
}

void Stream::interrupt() { mailbox_->raise(mailbox_->interrupted); }

void Stream::take_token(int index, Token token, const std::optional<Logprobs>& logprobs) {
  Choice& choice = *choices_[index];
  if (choice.parser.ended()) return;
  ++choice.tokens;
  if (choice.constraint && choice.constraint->cut_thinking()) choice.parser.allow_no_more_thought();
  const bool was_reasoning = choice.parser.reasoning();
  const bool was_answering = choice.parser.answering();
  const ReplyPieces pieces = parse(index, choice.text.push(token));
  choice.finished.reasoning_tokens += was_reasoning || choice.parser.reasoning() ? 1 : 0;
  if (logprobs && was_answering && (choice.parser.answering() || choice.parser.stop_string())) {
    const auto spelled = [&](const Logprob& each) {
      return PieceLogprob{std::string(tokenizer_.piece(each.token)), each.value};
    };
    TokenLogprobs& entry = choice.unsent_logprobs.emplace_back(TokenLogprobs{spelled(logprobs->chosen)});
    for (const Logprob& other : logprobs->top) entry.top.push_back(spelled(other));
  }
  emit(index, pieces);
  if (choice.parser.ended()) *choice.cancelled = true;
}

void Stream::take_end(int index, Reply reply) {
  Choice& choice = *choices_[index];
  ++finished_;
  if (reply.finish == Finish::failed) return events_.push_back({index, Failed{{Refusal::Kind::failed, reply.failure}}});
  if (!choice.parser.ended()) emit(index, parse(index, choice.text.flush()));
  if (!choice.parser.ended()) emit(index, choice.parser.finish(reply.finish == Finish::stop));
  if (!choice.unsent_logprobs.empty()) events_.push_back({index, AnswerText{{}, std::move(choice.unsent_logprobs)}});

  Finished& finished = choice.finished;
  choice.delivered = true;
  choice.moved_tokens = reply.moved_tokens;
  finished.ending = choice.ending(reply.finish);
  if (finished.ending == Ending::stop_string) finished.stop_string = choice.parser.stop_string().value_or("");
  finished.thinking_cut = choice.constraint && choice.constraint->cut_thinking();
  reply.tokens.resize(choice.tokens);
  finished.completion_tokens = static_cast<int>(choice.tokens);
  finished.message = choice.message;
  finished.reply = std::move(reply);
  events_.push_back({index, std::move(finished)});
}

ReplyPieces Stream::parse(int index, const std::string& text) {
  Choice& choice = *choices_[index];
  if (choice.reports_unparsed && !text.empty()) events_.push_back({index, UnparsedText{text}});
  return choice.parser.push(text);
}

void Stream::emit(int index, const ReplyPieces& pieces) {
  Choice& choice = *choices_[index];
  Message& message = choice.message;
  for (const auto& [kind, text] : pieces) {
    switch (kind) {
      case ReplyPiece::Kind::reasoning:
        message.reasoning += text;
        events_.push_back({index, ReasoningText{text}});
        break;
      case ReplyPiece::Kind::answer:
        message.content += text;
        events_.push_back({index, AnswerText{text, std::exchange(choice.unsent_logprobs, {})}});
        break;
      case ReplyPiece::Kind::call:
        message.calls.push_back({make_id("call_"), text});
        events_.push_back({index, CallStarted{message.calls.back().id, text}});
        break;
      case ReplyPiece::Kind::arguments:
        message.calls.back().arguments += text;
        events_.push_back({index, CallArguments{text}});
    }
  }
}

}  // namespace tidepool::service

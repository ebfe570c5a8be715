#include "server/proxy/upstream_reply.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "base/printable.h"
#include "service/random_id.h"

namespace tidepool::server {
namespace {

using namespace service;
using enum Refusal::Kind;

constexpr std::chrono::milliseconds kStartingInterval{20};
constexpr size_t kLongestComplaint = 400;

// Servers keep it in error.message, in error, in message or in detail.
std::string message_in(const std::string& body) {
  const Json json = parse_arguments(body);
  const Field error = Field(json)["error"];
  const Field message = (error.is_object() ? error["message"] : error) | Field(json)["message"] | Field(json)["detail"];
  return message.is_text() ? message.text() : body;
}

// Each server words an overflow in its own way, but all name the context length and the prompt's length first. One that
// blames the reply's length has other numbers, and compacting would not help.
std::optional<Refusal> overflow_in(const std::string& message) {
  if (message.find("context length") == std::string::npos && message.find("context size") == std::string::npos)
    return {};
  if (message.find("_tokens") < message.find("context")) return {};
  std::vector<int> numbers;
  for (size_t at = 0; numbers.size() < 2 && (at = message.find_first_of("0123456789", at)) != std::string::npos;)
    at = std::from_chars(&message[at], message.data() + message.size(), numbers.emplace_back()).ptr - message.data();
  if (numbers.size() < 2) return {};
  Refusal refusal(prompt_too_long, message);
  refusal.prompt_tokens = std::ranges::max(numbers);
  refusal.context_length = std::ranges::min(numbers) + 1;
  return refusal;
}

}  // namespace

UpstreamReply::UpstreamReply(const Upstream& upstream, const Query& query, const Json& body, int prompt_tokens,
                             const Compressed& compressed)
    : upstream_(upstream),
      client_(upstream, std::holds_alternative<Chat>(query.prompt) ? "/chat/completions" : "/completions", dump(body)),
      prompt_tokens_(prompt_tokens),
      totals_{.reply = {.compressed = compressed}},
      choices_(query.choices) {
  while (!client_.streaming()) {
    if (client_.closed()) throw refusal_for(client_.status(), client_.body());
    if (query.while_starting) query.while_starting();
    client_.poll(kStartingInterval);
  }
  for (int index = 0; index < query.choices; ++index) events_.push_back({index, Started{}});
}

std::optional<Event> UpstreamReply::next(std::chrono::milliseconds wait) {
  try {
    if (events_.empty() && !finished_) read(wait);
  } catch (const Refusal& refusal) {
    // Field complains as if about a client's request.
    const bool malformed = refusal.kind == invalid;
    events_.push_back(
        {0, Failed{malformed ? Refusal(upstream_failed, "the upstream server sent a malformed chunk") : refusal}});
    finished_ = true;
  }
  if (events_.empty()) return {};
  Event event = std::move(events_.front());
  events_.pop_front();
  return event;
}

void UpstreamReply::read(std::chrono::milliseconds wait) {
  std::optional<std::string> data = client_.take_event();
  if (!data) {
    client_.poll(wait);
    data = client_.take_event();
  }
  if (data ? *data == "[DONE]" : client_.closed()) return finish();
  if (data) take_chunk(*data);
}

void UpstreamReply::take_chunk(const std::string& data) {
  const Json json = parse_body(data);
  const Field chunk(json);
  if (chunk["error"].present()) throw refusal_for(500, data);
  for (const Field& choice : chunk["choices"].items()) {
    const int index = choice["index"].integer(0, static_cast<int>(choices_.size()) - 1).value_or(0);
    take_delta(index, choice["delta"] | choice);
    if (const Field reason = choice["finish_reason"]; !reason.text_or("").empty())
      choices_[index].ending = reason == "length"          ? Ending::length
                               : choices_[index].open_call ? Ending::tool_calls
                                                           : Ending::stop;
  }
  const Field usage = chunk["usage"];
  if (!usage.present()) return;
  prompt_tokens_ = usage["prompt_tokens"].integer(0, INT32_MAX / 2).value_or(prompt_tokens_);
  completion_tokens_ = usage["completion_tokens"].integer(0, INT32_MAX / 2);
  totals_.reply.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"].integer(0, INT32_MAX).value_or(0);
  totals_.reasoning_tokens = usage["completion_tokens_details"]["reasoning_tokens"].integer(0, INT32_MAX).value_or(0);
}

// No text may come between the pieces of a call.
void UpstreamReply::take_delta(int index, const Field& delta) {
  Choice& choice = choices_[index];
  const size_t before = events_.size();
  if (std::string text = (delta["reasoning_content"] | delta["reasoning"]).text_or("");
      !text.empty() && end_call(index))
    events_.push_back({index, ReasoningText{std::move(text)}});
  if (std::string text = (delta["content"] | delta["text"]).text_or(""); !text.empty() && end_call(index))
    events_.push_back({index, AnswerText{std::move(text)}});
  for (const Field& call : delta["tool_calls"].items()) take_call(index, call);
  if (events_.size() == before) return;
  ++choice.pieces;
  if (totals_.reply.prefill_seconds == 0) totals_.reply.prefill_seconds = watch_.seconds();
}

// Some servers give every call the same index, and some repeat the id with every piece.
void UpstreamReply::take_call(int index, const Field& call) {
  Choice& choice = choices_[index];
  const int number = call["index"].integer(0, INT32_MAX).value_or(0);
  const std::string id = call["id"].text_or("");
  if (choice.open_call_id.empty() || number != choice.open_call || (!id.empty() && id != choice.open_call_id)) {
    if (!end_call(index)) return;
    choice.open_call = number;
    choice.open_call_id = id.empty() ? make_id("call_") : id;
    events_.push_back({index, CallStarted{choice.open_call_id, call["function"]["name"].text()}});
  }
  std::string text = call["function"]["arguments"].text_or("");
  choice.arguments += text;
  if (!text.empty()) events_.push_back({index, CallArguments{std::move(text)}});
}

bool UpstreamReply::end_call(int index) {
  Choice& choice = choices_[index];
  const bool was_open = !std::exchange(choice.open_call_id, {}).empty();
  if (was_open && choice.arguments.empty() && choice.ending != Ending::length)
    events_.push_back({index, CallArguments{"{}"}});
  try {
    if (!choice.arguments.empty()) parse_body(std::exchange(choice.arguments, {}));
  } catch (const Refusal&) {
    choice.broken = true;
  }
  return !choice.broken;
}

// Without a usage, each piece counts as a token.
void UpstreamReply::finish() {
  if (!std::ranges::all_of(choices_, [](const Choice& choice) { return choice.ending.has_value(); }))
    throw Refusal(upstream_failed, "the upstream server broke off its answer");
  Reply& reply = totals_.reply;
  reply.prompt_tokens = prompt_tokens_;
  reply.decode_seconds = watch_.seconds() - reply.prefill_seconds;
  reply.decode_steps = std::max(0, completion_tokens_.value_or(choices_.front().pieces) - 1);
  for (int index = 0; index < std::ssize(choices_); ++index) {
    totals_.ending = end_call(index) ? choices_[index].ending.value_or(Ending::stop) : Ending::length;
    totals_.completion_tokens = !completion_tokens_ ? choices_[index].pieces : index == 0 ? *completion_tokens_ : 0;
    events_.push_back({index, totals_});
    totals_.reasoning_tokens = 0;
  }
  finished_ = true;
}

// A refused key is the proxy's fault and not the client's, and the complaint about it may quote a part of it.
Refusal UpstreamReply::refusal_for(int status, const std::string& body) const {
  if (status == 401 || status == 403)
    return {upstream_failed, fmt::format("the upstream server refused this proxy's key with HTTP {}", status)};
  if (status == 200) return {upstream_failed, "the upstream server's answer is not a stream of events"};
  std::string message = message_in(body);
  for (size_t at = 0; !upstream_.key.empty() && (at = message.find(upstream_.key, at)) != std::string::npos; at += 3)
    message.replace(at, upstream_.key.size(), "***");
  message = printable(message, kLongestComplaint);
  const Refusal::Kind kind = status == 400 || status == 413 || status == 422 ? invalid
                             : status == 429                                 ? queue_full
                             : status == 504                                 ? upstream_silent
                                                                             : upstream_failed;
  return overflow_in(message).value_or(
      Refusal(kind, fmt::format("the upstream server says: {} (HTTP {})", message, status)));
}

}  // namespace tidepool::server

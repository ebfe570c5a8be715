#include "service/turns.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <deque>
#include <set>
#include <utility>

#include "service/messages.h"
#include "text/reply/markers.h"

namespace tidepool::service {
namespace {

constexpr Tags kResultTags{"<tool_response>", "</tool_response>"};

struct Speaker {
  Irregularity repeated;
  Irregularity empty;
  const char* filler;  // stands for a message that is missing or empty
};

// Any but the system.
Speaker speaker_of(Role role) {
  using enum Irregularity;
  constexpr std::array kSpeakers = {Speaker{repeated_user, empty_user, "Continue."},
                                    Speaker{repeated_assistant, empty_assistant, "Understood."},
                                    Speaker{repeated_result, empty_result, "[no result]"}};
  return kSpeakers[static_cast<size_t>(role) - 1];
}

// The ids of the last turn's calls that have no result yet.
class OpenCalls {
 public:
  bool empty() const { return open_.empty(); }

  void add(const std::string& id) {
    in_order_.push_back(id);
    open_.insert(id);
  }

  // Returns the id of the call that a result answers: its own, or else the first that is open.
  std::string answer(const std::string& id) {
    while (!open_.contains(in_order_.front())) in_order_.pop_front();
    return std::move(open_.extract(open_.find(open_.contains(id) ? id : in_order_.front())).value());
  }

 private:
  std::deque<std::string> in_order_;
  std::multiset<std::string> open_;
};

class TurnTaker {
 public:
  explicit TurnTaker(const TurnRules& rules) : rules_(rules) {}

  void add(Message message, std::optional<Role> next) {
    if (message.role == Role::system) return turns_.push_back(std::move(message));
    if (message.role == Role::tool && open_calls_.empty() && !rules_.allows(result_without_call))
      message = as_user_message(message);
    const Speaker speaker = speaker_of(message.role);
    if (after_blanks(message.content).empty() && message.calls.empty() && !rules_.allows(speaker.empty))
      message.content = speaker.filler;

    // Qwen's templates do not take a result in the user's message for a question.
    const bool asks = message.role == Role::user && !message.content.starts_with(kResultTags.open);
    const bool greets = is_plain_reply(message) && next == Role::user;
    if (last_role() == Role::system && !asks && !rules_.allows(greets ? greeting : no_question)) fill(Role::user);
    // Nothing may come between calls and their results, so what the assistant says there is of the same turn.
    const bool same_turn = message.role == Role::assistant && last_role() == Role::assistant &&
                           (!message.calls.empty() || next == Role::tool);
    if (message.role != Role::tool && !same_turn) close_calls();
    if (message.role == Role::user && last_role() == Role::tool && !rules_.allows(user_after_result))
      fill(Role::assistant);
    append(std::move(message));
  }

  std::vector<Message> finish(Tail tail) {
    if (turns_.empty() || (last_role() == Role::system && !rules_.allows(no_question))) fill(Role::user);
    if (tail == Tail::open_reply) close_calls();
    return std::move(turns_);
  }

 private:
  using enum Irregularity;

  Role last_role() const { return turns_.empty() ? Role::system : turns_.back().role; }

  void fill(Role role) { append({role, speaker_of(role).filler}); }

  void append(Message message) {
    const bool joins_calls = message.role == Role::assistant && !open_calls_.empty();
    const bool merges =
        message.role == last_role() && (joins_calls || !rules_.allows(speaker_of(message.role).repeated));
    if (message.role == Role::tool && !open_calls_.empty()) message.call_id = open_calls_.answer(message.call_id);
    for (const ToolCall& call : message.calls) open_calls_.add(call.id);
    if (!merges) return turns_.push_back(std::move(message));
    Message& last = turns_.back();
    add_paragraph(last.content, message.content);
    add_paragraph(last.reasoning, message.reasoning);
    std::ranges::move(message.calls, std::back_inserter(last.calls));
  }

  void close_calls() {
    while (!open_calls_.empty() && !rules_.allows(call_without_result)) fill(Role::tool);
    open_calls_ = {};
  }

  const TurnRules& rules_;
  std::vector<Message> turns_;
  OpenCalls open_calls_;
};

}  // namespace

Message as_user_message(const Message& result) {
  return {Role::user, fmt::format("{}\n{}\n{}", kResultTags.open, result.content, kResultTags.close)};
}

std::vector<Message> with_regular_turns(std::vector<Message> messages, const TurnRules& rules, Tail tail) {
  TurnTaker taker(rules);
  for (size_t i = 0; i < messages.size(); ++i)
    taker.add(std::move(messages[i]), i + 1 < messages.size() ? std::optional(messages[i + 1].role) : std::nullopt);
  return taker.finish(tail);
}

}  // namespace tidepool::service

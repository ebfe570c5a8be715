#include "engine/service/turns.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "engine/service/messages.h"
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

class TurnTaker {
 public:
  explicit TurnTaker(const TurnRules& rules) : rules_(rules) {}

  void add(Message message, bool user_is_next) {
    if (message.role == Role::system) return turns_.push_back(std::move(message));
    if (message.role == Role::tool && open_calls_.empty() && !rules_.allows(result_without_call))
      message = as_user_message(message);
    const Speaker speaker = speaker_of(message.role);
    if (after_blanks(message.content).empty() && message.calls.empty() && !rules_.allows(speaker.empty))
      message.content = speaker.filler;

    // Qwen's templates do not take a result in the user's message for a question.
    const bool asks = message.role == Role::user && !message.content.starts_with(kResultTags.open);
    const bool greets = is_plain_reply(message) && user_is_next;
    if (last_role() == Role::system && !asks && !rules_.allows(greets ? greeting : no_question)) fill(Role::user);
    if (message.role != Role::tool && message.role != last_role()) close_calls();
    if (message.role == Role::user && last_role() == Role::tool && !rules_.allows(user_after_result))
      fill(Role::assistant);
    append(std::move(message));
  }

  std::vector<Message> finish(bool open_reply) {
    if (turns_.empty() || (last_role() == Role::system && !rules_.allows(no_question))) fill(Role::user);
    if (open_reply) close_calls();
    return std::move(turns_);
  }

 private:
  using enum Irregularity;

  Role last_role() const { return turns_.empty() ? Role::system : turns_.back().role; }

  void fill(Role role, std::string call_id = {}) {
    append({.role = role, .content = speaker_of(role).filler, .call_id = std::move(call_id)});
  }

  void append(Message message) {
    if (message.role == Role::tool && !open_calls_.empty()) {
      const auto own = open_calls_.find(message.call_id);
      open_calls_.erase(own != open_calls_.end() ? own : open_calls_.begin());
    }
    for (const ToolCall& call : message.calls) open_calls_.insert(call.id);

    // Nothing may come between calls and their results.
    const bool merges = message.role == last_role() &&
                        (!turns_.back().calls.empty() || !rules_.allows(speaker_of(message.role).repeated));
    if (!merges) return turns_.push_back(std::move(message));
    Message& last = turns_.back();
    add_paragraph(last.content, message.content);
    add_paragraph(last.reasoning, message.reasoning);
    std::ranges::move(message.calls, std::back_inserter(last.calls));
  }

  void close_calls() {
    while (!open_calls_.empty() && !rules_.allows(call_without_result)) fill(Role::tool, *open_calls_.begin());
    open_calls_.clear();
  }

  const TurnRules& rules_;
  std::vector<Message> turns_;
  std::multiset<std::string> open_calls_;  // the ids of those of the last turn that have no result yet
};

}  // namespace

Message as_user_message(const Message& result) {
  return {Role::user, fmt::format("{}\n{}\n{}", kResultTags.open, result.content, kResultTags.close)};
}

std::vector<Message> with_regular_turns(std::vector<Message> messages, const TurnRules& rules, bool open_reply) {
  TurnTaker taker(rules);
  for (size_t i = 0; i < messages.size(); ++i)
    taker.add(std::move(messages[i]), i + 1 < messages.size() && messages[i + 1].role == Role::user);
  return taker.finish(open_reply);
}

}  // namespace tidepool::service

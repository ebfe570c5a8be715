#pragma once

#include <bitset>
#include <cstdint>
#include <vector>

#include "service/query.h"

// The protocols allow messages in any order, and many chat templates do not.
namespace tidepool::service {

// What a template may refuse, or leave out of the prompt.
enum class Irregularity : uint8_t {
  repeated_user,
  repeated_assistant,
  repeated_result,
  empty_user,
  empty_assistant,
  empty_result,
  user_after_result,
  greeting,     // the assistant's text comes first, and the user answers it
  no_question,  // any other beginning without the user, as after compaction
  result_without_call,
  call_without_result,
  count
};

class TurnRules {
 public:
  static TurnRules lenient() {
    TurnRules rules;
    rules.allowed_.set();
    return rules;
  }

  void allow(Irregularity which) { allowed_.set(static_cast<size_t>(which)); }
  bool allows(Irregularity which) const { return allowed_[static_cast<size_t>(which)]; }

 private:
  std::bitset<static_cast<size_t>(Irregularity::count)> allowed_;
};

// What follows the last message of a prompt.
enum class Tail : uint8_t {
  open_reply,  // the model is to speak next
  nothing,
};

// A tool's result as the user's text.
Message as_user_message(const Message& result);

// Merges and bridges tidy messages until they keep the rules. What a model has answered is not rewritten for the sake
// of later turns, so a history that grows still begins as it did.
std::vector<Message> with_regular_turns(std::vector<Message> messages, const TurnRules& rules, Tail tail);

}  // namespace tidepool::service

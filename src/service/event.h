#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "engine/request.h"
#include "service/query.h"
#include "service/refusal.h"

// A reply as it is decoded. Each choice yields Started; then any reasoning, text and calls; then Finished or Failed.
// All text is whole UTF-8.
namespace tidepool::service {

struct Started {
  int cached_tokens = 0;
};

struct ReasoningText {
  std::string text;
};

struct PieceLogprob {
  std::string bytes;  // perhaps part of a character
  float value = 0;
};

struct TokenLogprobs {
  PieceLogprob chosen;
  std::vector<PieceLogprob> top;
};

struct AnswerText {
  std::string text;                     // empty only if there are logprobs
  std::vector<TokenLogprobs> logprobs;  // of the answer's tokens since the last AnswerText
};

// Ends the call before it, if there is one.
struct CallStarted {
  std::string id;
  std::string name;
};

// A call's pieces join into a JSON object, unless the reply ends inside it, and then as cut short.
struct CallArguments {
  std::string text;
};

// The text of a token as the model wrote it, markup and all. It comes before the events that are parsed from it.
struct UnparsedText {
  std::string text;
};

enum class Ending : uint8_t { stop, stop_string, tool_calls, length, cancelled };

struct Finished {
  Ending ending = Ending::stop;
  std::string stop_string;
  int completion_tokens = 0;  // another server gives their number, and not the tokens
  int reasoning_tokens = 0;   // of those
  bool thinking_cut = false;  // by its budget
  uint64_t seed = 0;
  Message message;  // all that the events have said
  Reply reply;
  std::vector<float> first_logits;
};

struct Failed {
  Refusal why;
};

struct Event {
  int choice = 0;
  std::variant<Started, UnparsedText, ReasoningText, AnswerText, CallStarted, CallArguments, Finished, Failed> what;
};

}  // namespace tidepool::service

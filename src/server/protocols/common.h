#pragma once

#include <chrono>
#include <string>

#include "server/exchange.h"
#include "server/field.h"
#include "service/completion_backend.h"

// What the adapters share. Each turns a body into a Query, and events into its own JSON.
namespace tidepool::server {

inline constexpr size_t kMostMessages = 32768;

// One request to a route that takes JSON. A Refusal that its handler throws is answered in the route's dialect.
struct Call {
  service::CompletionBackend& service;
  Exchange& exchange;
  Field body;
  std::chrono::milliseconds heartbeat;

  void answer(const Json& value) const { exchange.send(200, "application/json", dump(value)); }
};

void chat_completions(const Call& call);
void completions(const Call& call);
void responses(const Call& call);
void messages(const Call& call);
void count_tokens(const Call& call);

// The conversation in a body of /v1/chat/completions.
service::Chat read_openai_chat(const Field& body);

// These check the type alone, and leave the range to the service. A whole number beyond an int becomes the nearest one.
std::optional<int> read_integer(const Field& field);
std::optional<float> read_number(const Field& field);

// The sampling settings and the other fields that all protocols spell alike.
service::Query read_query(const Field& body);
std::vector<std::string> read_stops(const Field& stops);
// The answer's schema: from the protocol's `format`, which keeps it in `schema`, or from other servers' fields.
std::optional<std::string> read_schema(const Field& body, const Field& format, const Field& schema);
void read_thinking(const Field& body, service::Chat& chat);
void read_effort(const Field& effort, service::Thinking& thinking);

int64_t unix_time();

}  // namespace tidepool::server

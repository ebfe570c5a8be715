#pragma once

#include <chrono>
#include <string>

#include "engine/service/answerer.h"
#include "server/exchange.h"
#include "server/field.h"

// What the adapters share. Each turns a body into a Query, and events into its own JSON.
namespace tidepool::server {

inline constexpr size_t kMostMessages = 32768;
inline constexpr size_t kMostTools = 2048;

// One request to a route that takes JSON. A Refusal that its handler throws is answered in the route's dialect.
struct Call {
  service::Answerer& service;
  Exchange& exchange;
  Field body;
  std::chrono::milliseconds heartbeat;

  const Sampling& defaults() const { return service.default_sampling(); }
  void answer(const Json& value) const { exchange.send(200, "application/json", dump(value)); }
};

void chat_completions(const Call& call);
void completions(const Call& call);
void responses(const Call& call);
void messages(const Call& call);
void count_tokens(const Call& call);

// Of a body of /v1/chat/completions: all but the prompt, and the conversation.
service::Query read_openai_options(const Field& body, const Sampling& defaults);
service::Chat read_openai_chat(const Field& body);

// The sampling settings and the other fields that all protocols spell alike.
service::Query read_query(const Field& body, const Sampling& defaults);
std::vector<std::string> read_stops(const Field& stops);
// `schema` is where this protocol keeps it, if the format has one.
std::optional<std::string> read_format(const Field& format, const Field& schema);
// One that every syntax of calls can spell.
const std::string& read_tool_name(const Field& field);
Tool read_tool(const Field& tool, const Field& parameters);
// OpenAI's words. A choice that names a tool does so in `name`.
void read_tool_choice(const Field& choice, const Field& name, service::Chat& chat);
void read_thinking(const Field& body, service::Chat& chat);

// What becomes of an image or a file. The user can take back a new one, but the client will resend any other for good.
enum class Attachments : uint8_t { refuse, replace };

// A string, or a list of parts.
std::string read_text(const Field& content, Attachments attachments);
void add_part(const Field& part, Attachments attachments, std::string& text);

int64_t unix_time();

}  // namespace tidepool::server

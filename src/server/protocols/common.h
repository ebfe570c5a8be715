#pragma once

#include <chrono>
#include <span>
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

std::string refusal_body(Dialect dialect, const service::Refusal& refusal);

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
Tool read_tool(const Field& tool, const Field& parameters);
// OpenAI's words. A choice that names a tool does so in `name`.
void read_tool_choice(const Field& choice, const Field& name, service::Chat& chat);
void read_thinking(const Field& body, service::Chat& chat);

// What becomes of an image or a file. The user can take back a new one, but the client will resend any other for good.
enum class Attachments : uint8_t { refuse, replace };

// A string, or a list of parts.
std::string read_text(const Field& content, Attachments attachments);
void add_part(const Field& part, Attachments attachments, std::string& text);

// Builds one protocol's answer, and sends its events if it streams.
class ReplyWriter {
 public:
  explicit ReplyWriter(const Call& call) : call_(call), streams_(call.body["stream"].flag().value_or(false)) {}
  virtual ~ReplyWriter() = default;

  // Answers the call from these queries, whose choices are numbered on from each other. A Refusal is thrown on unless
  // the stream has begun.
  void relay(std::vector<service::Query> queries);

 protected:
  virtual void begin() = 0;
  virtual void take(const service::Event& event) = 0;  // never Failed
  virtual void keep_alive() = 0;
  virtual Json end() = 0;  // the whole answer
  virtual void fail_stream(const service::Refusal& refusal) = 0;
  // Whether the client must hear of this inside a stream, even if none has begun.
  virtual bool belongs_in_stream(const service::Refusal& /*refusal*/) const { return false; }

  void send(std::string_view name, const Json& data) const;
  // How long a reply took, and what was approximated.
  void add_figures(const Reply& reply, Json& object) const;

  const Call& call_;
  const bool streams_;
  int prompt_tokens_ = 0;

 private:
  struct ClientLeft : std::exception {};

  void relay_events(std::span<const std::unique_ptr<service::EventSource>> sources, int choices_each);
  void open();
  // Throws ClientLeft.
  void watch_client();

  bool opened_ = false;
  std::chrono::steady_clock::time_point last_sign_of_life_ = std::chrono::steady_clock::now();
};

int64_t unix_time();

}  // namespace tidepool::server

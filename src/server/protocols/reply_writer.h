#pragma once

#include <chrono>
#include <span>

#include "server/errors.h"
#include "server/protocols/common.h"

namespace tidepool::server {

// Builds one protocol's answer, and sends its events if it streams.
class ReplyWriter {
 public:
  explicit ReplyWriter(const Call& call) : call_(call), streams_(call.body["stream"].flag().value_or(false)) {}
  virtual ~ReplyWriter() = default;

  // Answers the call. A Refusal is thrown on unless the stream has begun.
  void relay(service::Query query);
  // The same for each of these prompts, whose choices are numbered on from each other.
  void relay(service::Query query, std::vector<service::Prompt> prompts);

 protected:
  virtual void begin() = 0;
  virtual void take(const service::Event& event) = 0;  // never Failed
  virtual void keep_alive() = 0;
  virtual Json end() = 0;  // the whole answer
  virtual void fail_stream(const service::Refusal& refusal) {
    call_.exchange.send_event("", refusal_body(Dialect::openai, refusal));
  }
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

}  // namespace tidepool::server

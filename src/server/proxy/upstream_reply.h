#pragma once

#include <deque>
#include <vector>

#include "server/field.h"
#include "server/proxy/event_client.h"
#include "service/completion_backend.h"

namespace tidepool::server {

// The upstream's chunks, as events. Its choices finish together, since their usage comes last.
class UpstreamReply final : public service::EventSource {
 public:
  // Waits until the upstream begins to answer, and throws Refusal if it declines. `prompt_tokens` is an estimate.
  UpstreamReply(const Upstream& upstream, const service::Query& query, const Json& body, int prompt_tokens,
                const Compressed& compressed);

  int prompt_tokens() const override { return prompt_tokens_; }
  std::optional<service::Event> next(std::chrono::milliseconds wait) override;
  void interrupt() override { client_.interrupt(); }
  bool ended() const override { return finished_ && events_.empty(); }

 private:
  struct Choice {
    std::optional<service::Ending> ending;
    std::optional<int> open_call;  // by the upstream's index
    std::string open_call_id;
    std::string arguments;  // of that call
    bool broken = false;    // by a call whose arguments are no object, after which nothing is passed on
    int pieces = 0;
  };

  void read(std::chrono::milliseconds wait);
  void take_chunk(const std::string& data);
  void take_delta(int index, const Field& delta);
  void take_call(int index, const Field& call);
  // Says whether the choice may go on.
  bool end_call(int index);
  void finish();
  // For an error that the upstream has sent with this status.
  service::Refusal refusal_for(int status, const std::string& body) const;

  const Upstream& upstream_;
  EventClient client_;
  int prompt_tokens_;
  std::optional<int> completion_tokens_;
  service::Finished totals_;
  Stopwatch watch_;
  std::vector<Choice> choices_;
  std::deque<service::Event> events_;
  bool finished_ = false;
};

}  // namespace tidepool::server

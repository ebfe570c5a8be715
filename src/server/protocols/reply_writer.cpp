#include "server/protocols/reply_writer.h"

#include <utility>

namespace tidepool::server {
namespace {

std::string summary_of(const service::Finished& finished) {
  const Reply& reply = finished.reply;
  return fmt::format("{} prompt tokens, {} cached; {} decoded at {:.1f} tok/s{}", reply.prompt_tokens,
                     reply.cached_tokens, finished.completion_tokens, reply.decode_tokens_per_second(),
                     reply.exact() ? "" : "; approximate");
}

}  // namespace

void ReplyWriter::relay(service::Query query) {
  std::vector<service::Prompt> prompts;
  prompts.push_back(std::exchange(query.prompt, {}));
  relay(std::move(query), std::move(prompts));
}

void ReplyWriter::relay(service::Query query, std::vector<service::Prompt> prompts) {
  try {
    query.while_starting = [this] { watch_client(); };
    query.streamed = streams_;
    std::vector<std::unique_ptr<service::EventSource>> sources;
    for (service::Prompt& prompt : prompts) {
      service::Query one = query;
      one.prompt = std::move(prompt);
      sources.push_back(call_.service.start(std::move(one)));
    }
    relay_events(sources, query.choices);
  } catch (const ClientLeft&) {
    call_.exchange.note("the client left");
  } catch (const service::Refusal& refusal) {
    if (!streams_ || !(opened_ || belongs_in_stream(refusal))) throw;
    call_.exchange.note(reason_for_log(refusal));
    open();
    fail_stream(refusal);
  }
}

void ReplyWriter::relay_events(std::span<const std::unique_ptr<service::EventSource>> sources, int choices_each) {
  const std::stop_callback wake(call_.exchange.client_left(), [sources] {
    for (const auto& source : sources) source->interrupt();
  });
  open();
  for (size_t i = 0; i < sources.size(); ++i) {
    while (!sources[i]->ended()) {
      watch_client();
      const auto to_heartbeat = last_sign_of_life_ + call_.heartbeat - std::chrono::steady_clock::now();
      std::optional<service::Event> event =
          sources[i]->next(std::chrono::ceil<std::chrono::milliseconds>(to_heartbeat));
      if (!event) continue;
      if (const auto* failed = std::get_if<service::Failed>(&event->what)) throw service::Refusal(failed->why);
      prompt_tokens_ = 0;
      for (const auto& source : sources) prompt_tokens_ += source->prompt_tokens();
      event->choice += static_cast<int>(i) * choices_each;
      const auto* finished = std::get_if<service::Finished>(&event->what);
      if (finished != nullptr && event->choice == 0) call_.exchange.note(summary_of(*finished));
      take(*event);
    }
  }
  const Json whole = end();
  if (!streams_) call_.answer(whole);
}

void ReplyWriter::open() {
  if (std::exchange(opened_, true)) return;
  call_.exchange.end_preparation();
  if (streams_) call_.exchange.begin_events();
  begin();
}

// By the clock alone, since an event need not lead to any bytes.
void ReplyWriter::watch_client() {
  if (call_.exchange.client_gone()) throw ClientLeft();
  if (std::chrono::steady_clock::now() - last_sign_of_life_ < call_.heartbeat) return;
  open();
  keep_alive();
  last_sign_of_life_ = std::chrono::steady_clock::now();
}

void ReplyWriter::send(std::string_view name, const Json& data) const {
  if (streams_) call_.exchange.send_event(name, dump(data));
}

void ReplyWriter::add_figures(const Reply& reply, Json& object) const {
  object["timings"] = {
      {"queue_ms", 1000 * reply.queue_seconds},     {"prefill_ms", 1000 * reply.prefill_seconds},
      {"decode_ms", 1000 * reply.decode_seconds},   {"decode_tokens_per_sec", reply.decode_tokens_per_second()},
      {"tokens_per_step", reply.tokens_per_step()}, {"drafted_tokens", reply.drafted_tokens},
      {"accepted_tokens", reply.accepted_tokens},   {"compression_ms", 1000 * reply.compressed.seconds}};
  if (const Compressed& counts = reply.compressed; counts.any())
    object["compression"] = {{"original_tokens", counts.original_tokens}, {"kept_tokens", counts.kept_tokens}};
  const Plan* plan = call_.service.plan();
  if (plan == nullptr) return;
  object["kv"] = {{"exact", reply.exact()},
                  {"policy", name_of(plan->policy)},
                  {"budget_tokens", reply.partial_steps > 0 ? reply.budget : plan->limits.kv.budget()},
                  {"partial_tokens", reply.partial_steps},
                  {"moved_tokens", reply.moved_tokens},
                  {"reused_tokens", reply.reused_tokens},
                  {"sparse_tokens", reply.sparse_tokens}};
  if (const std::optional<double> share = reply.unread_share()) object["kv"]["unread_share"] = *share;
}

}  // namespace tidepool::server

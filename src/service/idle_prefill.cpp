#include "service/idle_prefill.h"

#include <algorithm>
#include <utility>

#include "service/refusal.h"

namespace tidepool::service {
namespace {

constexpr int kWorthPrefillingAhead = 256;  // tokens of a prompt

Request in_cache_of(const Query& query, Request request) {
  request.cache_salt = query.cache_salt;
  request.exact_only = true;
  request.exact_prefill = query.exact_prefill;
  return request;
}

}  // namespace

// Background requests run in order, so the short one is done before a next turn can have much use for the long one.
void IdlePrefill::after_reply(const Query& answered, const std::optional<Query>& uncompressed, int system_tokens,
                              const Answer& answer) {
  if (answer.prompt_tokens >= kWorthPrefillingAhead || answer.moved_tokens > 0) {
    std::optional<Request> request = next_turn(answered, answer.message);
    if (!request && answer.moved_tokens > 0) request = renderer_.render(answered.prompt).request;
    if (request) submit(std::move(*request), answered, system_tokens);
  }
  if (std::optional<Request> whole = uncompressed ? render_whole(*uncompressed) : std::nullopt)
    submit(next_turn(*uncompressed, answer.message).value_or(std::move(*whole)), answered, system_tokens);
}

std::optional<size_t> IdlePrefill::uncached_bytes(const Query& uncompressed) {
  std::optional<Request> whole = render_whole(uncompressed);
  if (!whole) return {};
  const Request request = in_cache_of(uncompressed, std::move(*whole));
  size_t bytes = 0;
  for (const Token token : std::span(request.prompt).subspan(engine_.cached_tokens(request)))
    bytes += tokenizer_.piece(token).size();
  return bytes;
}

// Compression also makes room for the reply, so a prompt that nearly fills the context stays compressed.
std::optional<Request> IdlePrefill::render_whole(const Query& uncompressed) const {
  const int context = engine_.plan().limits.kv.context;
  const int reply_tokens = std::min(uncompressed.max_tokens.value_or(context), context / 4);
  try {
    limits_.check_text(uncompressed.prompt);
    Request request = renderer_.render(uncompressed.prompt).request;
    limits_.check_tokens(request.prompt);
    if (std::ssize(request.prompt) + reply_tokens <= context) return request;
  } catch (const Refusal&) {  // NOLINT(bugprone-empty-catch): the compressed form may still be served
  }
  return {};
}

// The reply's own keys may be inexact, and the client will send it back without its reasoning or spelled otherwise.
std::optional<Request> IdlePrefill::next_turn(const Query& query, const Message& message) const {
  const auto* chat = std::get_if<Chat>(&query.prompt);
  if (chat == nullptr || engine_.plan().reuse.reuse_replies) return {};
  return renderer_.next_turn(*chat, message);
}

void IdlePrefill::submit(Request request, const Query& query, int system_tokens) {
  if (std::ssize(request.prompt) >= engine_.plan().limits.kv.context) return;
  request.system_tokens = system_tokens;
  request.max_tokens = 0;
  request.background = true;
  engine_.submit(in_cache_of(query, std::move(request)));
}

}  // namespace tidepool::service

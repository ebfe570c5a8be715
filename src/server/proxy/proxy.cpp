#include "server/proxy/proxy.h"

#include <utility>

#include "server/proxy/upstream_reply.h"
#include "server/proxy/upstream_request.h"
#include "service/shorten.h"

namespace tidepool::server {

using namespace service;

Proxy::Proxy(Upstream upstream, const CompressionSettings& settings, const ScorerPlan& plan,
             const DeviceOptions& device, Options options, const Progress& progress)
    : upstream_(std::move(upstream)),
      options_(std::move(options)),
      name_(options_.model_name.value_or(upstream_.model.value_or("upstream"))),
      scorer_(plan, device, progress),
      compressor_(settings, scorer_) {}

std::unique_ptr<EventSource> Proxy::start_valid(Query query) {
  if (query.top_logprobs) throw Refusal::because("logprobs do not pass through this proxy", "logprobs");
  const Compressed compressed = shorten(query, compressor_, compressor_.tokenizer());
  if (!query.max_tokens) query.max_tokens = options_.max_tokens;
  if (!query.seed) query.seed = options_.seed;
  const std::string model = upstream_.model.value_or(query.model.empty() ? name_ : query.model);
  const Json body = upstream_request(query, sampling_for(options_, query.sampling), model);
  return std::make_unique<UpstreamReply>(upstream_, query, body, count_tokens(query.prompt), compressed);
}

int Proxy::count_tokens(const Prompt& prompt) const {
  if (const auto* tokens = std::get_if<std::vector<Token>>(&prompt)) return static_cast<int>(tokens->size());
  std::string text;
  if (const auto* chat = std::get_if<Chat>(&prompt)) {
    for (const Tool& tool : chat->tools) text += tool.name + tool.description + tool.parameters;
    for (const Message& message : chat->messages) {
      text += message.reasoning + message.content + '\n';
      for (const ToolCall& call : message.calls) text += call.name + call.arguments;
    }
  } else {
    text = std::get<RawText>(prompt).text;
  }
  return static_cast<int>(compressor_.tokenizer().encode(text, Specials::as_text).size());
}

}  // namespace tidepool::server

#include "service/shorten.h"

#include <vector>

namespace tidepool::service {

Compressed shorten(Query& query, Compressor& compressor, const Tokenizer& target) {
  CompressionRequest request{query.compression, query.keep_ratio, query.session, query.cache_salt};
  if (query.while_starting) request.progress = [&](std::string_view, uint64_t, uint64_t) { query.while_starting(); };
  if (auto* raw = std::get_if<RawText>(&query.prompt)) return compressor.compress_raw(raw->text, target, request);
  auto* chat = std::get_if<Chat>(&query.prompt);
  if (chat == nullptr) return {};

  using enum Compressor::Speaker;
  std::vector<Compressor::Text> texts;
  for (Message& message : chat->messages) {
    if (message.role != Role::system)
      texts.push_back({message.role == Role::user   ? user
                       : message.role == Role::tool ? tool
                                                    : model,
                       &message.content});
  }
  return compressor.compress(std::span<const Compressor::Text>(texts), request);
}

}  // namespace tidepool::service

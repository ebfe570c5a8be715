#include "service/shorten.h"

#include <utility>
#include <vector>

namespace tidepool::service {

Compressed shorten(Query& query, Compressor& compressor, const Tokenizer& target,
                   CompressionRequest::UncachedBytes uncached_bytes) {
  const CompressionRequest request{.mode = query.compression,
                                   .keep_ratio = query.keep_ratio,
                                   .session = query.session,
                                   .salt = query.cache_salt,
                                   .question_bytes = query.layout.question_bytes,
                                   .uncached_bytes = std::move(uncached_bytes),
                                   .progress = [&](std::string_view task, uint64_t done, uint64_t total) {
                                     if (query.while_starting) query.while_starting();
                                     if (query.progress) query.progress(task, done, total);
                                   }};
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
  return compressor.compress(texts, request);
}

}  // namespace tidepool::service

#pragma once

#include <optional>

#include "engine/engine_thread.h"
#include "service/chat_renderer.h"
#include "service/prompt_limits.h"
#include "service/stream.h"

namespace tidepool::service {

// Prefills, while the engine has nothing else to do, what a client's next request is likely to begin with. That is the
// reply as it will be sent back, and the exact form of a prompt that was compressed or made of moved text.
class IdlePrefill {
 public:
  IdlePrefill(EngineThread& engine, const ChatRenderer& renderer, const Tokenizer& tokenizer,
              const PromptLimits& limits)
      : engine_(engine), renderer_(renderer), tokenizer_(tokenizer), limits_(limits) {}

  // `uncompressed` is the query as it came, if that should be prefilled too.
  void after_reply(const Query& answered, const std::optional<Query>& uncompressed, int system_tokens,
                   const Answer& answer);

  // The text at the end of a prompt that the cache lacks. Empty if the prompt needs compression to fit.
  std::optional<size_t> uncached_bytes(const Query& uncompressed);

 private:
  std::optional<Request> render_whole(const Query& uncompressed) const;
  std::optional<Request> next_turn(const Query& query, const Message& message) const;
  void submit(Request request, const Query& query, int system_tokens);

  EngineThread& engine_;
  const ChatRenderer& renderer_;
  const Tokenizer& tokenizer_;
  const PromptLimits& limits_;
};

}  // namespace tidepool::service

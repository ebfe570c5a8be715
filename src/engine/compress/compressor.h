#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/compress/keep_ratio.h"
#include "engine/compress/recent.h"
#include "engine/request.h"
#include "engine/scorer/scorer.h"
#include "text/tokenizer.h"

namespace tidepool {

// What one request may say about its compression.
struct CompressionRequest {
  using UncachedBytes = std::function<std::optional<size_t>()>;

  std::optional<Compression> mode;
  std::optional<float> keep_ratio;
  std::string session;
  std::string salt;  // as a request's cache_salt
  // The end of the newest message, if the caller knows that to be the question.
  size_t question_bytes = 0;
  // If it gives a number, the target has the uncompressed conversation cached but for so much text at its end.
  UncachedBytes uncached_bytes;
  Progress progress;
};

// Shortens what users and tools have said to the passages that matter for the user's question. It works on the text of
// messages, before any template, so a conversation's structure is never at risk. A turn is all that is said between two
// replies; once shortened, it keeps that form until the target has it cached whole. Any thread may call it.
class Compressor {
 public:
  enum class Speaker : uint8_t { user, tool, model };

  struct Text {
    Speaker speaker;
    std::string* content;
  };

  // A turn of which more than `context_length` tokens would remain is left as it is, for the caller to refuse.
  Compressor(CompressionSettings settings, const ScorerPlan& plan, ScorerLender lend_scorer, int context_length);

  // With the scorer of an Engine or an EngineThread, whose plan compresses.
  template <typename AnyEngine>
  explicit Compressor(AnyEngine& engine)
      : Compressor(
            engine.plan().compression, engine.plan().scorer.value(),
            [&engine](const auto& use) { engine.with_scorer(use); }, engine.plan().limits.kv.context) {}
  // With a scorer that serves no engine.
  Compressor(CompressionSettings settings, Scorer& scorer);

  Compressed compress(std::span<const Text> conversation, const CompressionRequest& request);
  // A prompt without a template. If it spells special tokens it has a structure that is unknown here, and stays whole.
  Compressed compress_raw(std::string& text, const Tokenizer& target, const CompressionRequest& request);

  const Tokenizer& tokenizer() const { return tokenizer_; }
  void forget();

 private:
  // A turn, shortened.
  struct Form {
    std::vector<size_t> question_bytes;   // per text, at its end
    std::vector<std::vector<bool>> kept;  // per text, for each passage before those
    Compressed counts;
  };
  // Of the turns that have one. It is null for a turn that has always been cached whole, and may need one later.
  using Forms = std::vector<std::pair<size_t, std::shared_ptr<const Form>>>;

  int least_tokens(const CompressionRequest& request) const;
  bool may_shorten(std::span<const Text> turn, const CompressionRequest& request) const;
  std::optional<Form> shorten(std::span<const Text> turn, std::string_view question, size_t question_bytes,
                              const CompressionRequest& request);

  CompressionSettings settings_;
  Tokenizer tokenizer_;
  ScorerLender lend_scorer_;
  int context_length_;

  std::mutex mutex_;  // guards the next two
  Recent<Forms> conversations_;
  Recent<SessionRatio> sessions_;
};

}  // namespace tidepool

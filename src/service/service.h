#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <string>

#include "engine/compress/compressor.h"
#include "engine/engine_thread.h"
#include "service/idle_prefill.h"
#include "service/prepared_model.h"
#include "service/prompt_limits.h"
#include "service/refusal.h"
#include "service/stream.h"

namespace tidepool::service {

// A loaded model that takes queries and streams events. Any number of threads may call it; each does its own rendering
// and tokenizing, and waits for the device only to compress or to clear the cache.
class Service final : public CompletionBackend {
 public:
  // Loads the weights, and logs nothing.
  explicit Service(PreparedModel prepared, const Progress& progress = {});

  // Waits for the reply to a query of one choice, and shows `on_event` its events on this thread. Throws Refusal.
  Finished generate(const Query& query, const std::function<void(const Event&)>& on_event = {});

  int count_tokens(const Prompt& prompt) const override { return static_cast<int>(prompt_tokens(prompt).size()); }
  std::vector<Token> prompt_tokens(const Prompt& prompt) const;

  // The prompts that put a text in the cache: as it is, and as a system message unless it would be found there anyway.
  std::vector<Prompt> ways_to_warm(const std::string& text) const;

  // Forgets what is cached in memory, compressed turns too.
  void clear_cache();

  const std::string& model_name() const override { return options_.model_name.value(); }
  const Plan* plan() const override { return &engine_.plan(); }
  bool can_think() const { return renderer_.can_think(); }
  const Settings& settings() const { return settings_; }
  // With every default filled in that the card or the model gives.
  const Options& options() const { return options_; }
  const Tokenizer& tokenizer() const { return tokenizer_; }
  EngineThread& engine() { return engine_; }
  int context_length() const { return engine_.plan().limits.kv.context; }

 private:
  std::unique_ptr<EventSource> start_valid(Query query) override;
  Compression compression_for(const Query& query) const {
    return query.compression.value_or(settings_.compression.mode);
  }
  // With `uncompressed`, which is a copy of the query, the turns that are cached in that form keep it.
  Compressed compress(Query& query, const std::optional<Query>& uncompressed);
  void complete(const Query& query, Request& request) const;
  std::optional<GrammarWalk> grammar_for(const Query& query);
  ReplyParser::Options parsing_for(const Query& query, ReplyParser::Start start) const;
  void take_places(int choices);

  Settings settings_;
  Options options_;
  PromptLimits prompt_limits_;
  Tokenizer tokenizer_;
  ChatRenderer renderer_;
  Grammars grammars_;
  std::future<void> sorting_;  // of their vocabulary, while the weights load. If it fails, the first form does it.
  std::atomic<int> unfinished_ = 0;
  Notifier notifier_;
  std::optional<Compressor> compressor_;
  EngineThread engine_;  // after all that its callbacks use
  IdlePrefill idle_prefill_;
};

// What every front does to load a model: logs the plan, loads the weights, and warms the cache.
std::unique_ptr<Service> load(PreparedModel prepared, const Progress& progress = {});
std::unique_ptr<Service> load(const Config& config, const Progress& progress = {});

}  // namespace tidepool::service

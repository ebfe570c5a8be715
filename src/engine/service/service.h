#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "engine/engine_thread.h"
#include "engine/service/options.h"
#include "engine/service/prompter.h"
#include "engine/service/refusal.h"
#include "engine/service/stream.h"

namespace tidepool::service {

// A loaded model that takes text and streams events. Any number of threads may call it; each does its own rendering
// and tokenizing, so nothing here waits for the device. It must outlive its streams.
class Service {
 public:
  Service(const Checkpoint& checkpoint, Model model, const Plan& plan, const Options& options,
          const Progress& progress = {});

  // Both throw Refusal.
  std::unique_ptr<Stream> start(const Query& query);
  std::vector<Token> prompt_tokens(const Prompt& prompt) const { return prompter_.render(prompt).request.prompt; }

  // The prompts that put a text in the cache: as it is, and as a system message unless it would be found there anyway.
  std::vector<Prompt> ways_to_warm(const std::string& text) const;

  // Refuses new queries from now on. Those that have started go on.
  void stop_accepting() { accepting_ = false; }
  bool accepting() const { return accepting_; }

  const std::string& model_name() const { return options_.model_name.value(); }
  bool can_think() const { return prompter_.can_think(); }
  // With every default filled in that the card or the model gives.
  const Options& options() const { return options_; }
  const Tokenizer& tokenizer() const { return tokenizer_; }
  EngineThread& engine() { return engine_; }
  int window() const { return engine_.plan().limits.kv.context; }

 private:
  void check(const Query& query, const Request& request) const;
  std::optional<GrammarWalk> grammar_for(const Query& query);
  ReplyParser::Options parsing_for(const Query& query, ReplyParser::Start start) const;
  void take_places(int choices);
  void read_ahead(const Query& query, Message reply);

  Options options_;
  Tokenizer tokenizer_;
  Prompter prompter_;
  Grammars grammars_;
  std::atomic<bool> accepting_ = true;
  std::atomic<int> unfinished_ = 0;
  Waker waker_;
  EngineThread engine_;  // last, since its callbacks use the others
};

}  // namespace tidepool::service

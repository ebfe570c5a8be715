#pragma once

#include <array>
#include <chrono>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "engine/engine_thread.h"
#include "engine/service/event.h"
#include "engine/service/query.h"
#include "engine/service/refusal.h"

namespace tidepool::service {

// Whatever is unset comes from the model card, and then from the model.
struct Options {
  std::optional<std::string> model_name;
  std::optional<std::filesystem::path> model_card;
  std::optional<std::filesystem::path> chat_template_file;
  Sampling sampling;
  std::optional<int> max_tokens;  // for queries that give none
  std::optional<bool> thinking;
  std::optional<int> think_max_tokens;
  std::optional<int> reserve_tokens;
  std::array<std::optional<int>, 5> effort_tokens;  // by Effort
  int max_queue = 256;                              // requests that wait, beyond those that run
};

// The replies to one query. Dropping it cancels them.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual int prompt_tokens() const = 0;
  // Empty if nothing came in that time, or if it has ended.
  virtual std::optional<Event> next(std::chrono::milliseconds wait) = 0;
  // Whether every choice's last event has been taken.
  virtual bool ended() const = 0;
};

// A loaded model that takes text and streams events. Any number of threads may call it; each does its own rendering
// and tokenizing, so nothing here waits for the device.
class Service {
 public:
  Service(const Checkpoint& checkpoint, Model model, const Plan& plan, const Options& options,
          const Progress& progress = {});
  ~Service();

  // Both throw Refusal.
  std::unique_ptr<Stream> start(const Query& query);
  std::vector<Token> prompt_tokens(const Prompt& prompt) const;

  // Refuses new queries from now on. Those that have started go on.
  void stop_accepting();

  const std::string& model_name() const;
  bool can_think() const;
  // With every default filled in that the card or the model gives.
  const Options& options() const;
  const Tokenizer& tokenizer() const;
  EngineThread& engine();

 private:
  struct Parts;

  std::unique_ptr<Parts> parts_;
};

}  // namespace tidepool::service

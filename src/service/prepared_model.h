#pragma once

#include "base/progress.h"
#include "plan/planner.h"
#include "service/chat_renderer.h"
#include "service/config.h"

// The quick half of loading. It reads no weights, so that a mistake in the settings or the prompt shows at once.
namespace tidepool::service {

struct PlannedModel {
  Model model;
  Plan plan;
};

PlannedModel plan_model(const Checkpoint& checkpoint, const Settings& settings, const Progress& progress = {});

struct PreparedModel {
  Config config;  // its options have their defaults, and its files to warm have been read
  Checkpoint checkpoint;
  Model model;
  Plan plan;
  Tokenizer tokenizer;
  ChatRenderer renderer;

  // Throws the Refusal that the loaded model would, if the prompt were not compressed.
  void check(const Prompt& prompt) const;
};

// `progress` reports downloads.
PreparedModel prepare(Config config, const Progress& progress = {});

// Logs the plan, and whatever about it the user might not expect.
void announce(const PreparedModel& prepared);

}  // namespace tidepool::service

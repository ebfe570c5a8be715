#pragma once

#include <string>

#include "cli/arguments.h"
#include "cli/report.h"

// Each command returns the exit status.
namespace tidepool::cli {

int run(const Arguments& arguments);
int inspect(const Arguments& arguments);
int tokenize(const Arguments& arguments);
int compress(const Arguments& arguments);
int bench(const Arguments& arguments);
int evaluate(const Arguments& arguments);
int serve(const Arguments& arguments);
int launch(const Arguments& arguments);
int cache(const Arguments& arguments);

// Shared by the commands.

void print(const Lines& lines);

Progress progress_for(const Arguments& arguments);

void check_input(const Arguments& arguments);

struct PlannedModel {
  Model model;
  Plan plan;
};

PlannedModel plan_model(const Checkpoint& checkpoint, const Settings& settings, const Progress& progress = {});

// Logs the plan, and anything about the window that the user might not expect.
void announce(const PlannedModel& planned);

}  // namespace tidepool::cli

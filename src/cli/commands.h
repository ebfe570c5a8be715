#pragma once

#include <string>

#include "cli/arguments.h"
#include "cli/report.h"
#include "service/prepared_model.h"
#include "service/progress_bar.h"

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
int examine(const Arguments& arguments);

// Shared by the commands.

void print(const Lines& lines);

using service::progress_for;

// For the reply to one text, as --raw, --system and --max-tokens ask.
service::Query query_for(const Arguments& arguments, std::string text, std::vector<size_t> file_ends = {});

}  // namespace tidepool::cli

#include <utility>

#include "base/error.h"
#include "cli/commands.h"

namespace tidepool::cli {
namespace {

int bench_first_token(const Arguments& arguments) {
  const service::Query query = query_for(arguments, read_input(arguments.input));
  const auto loaded = service::load(arguments, progress_for(arguments));
  const FirstTokenBenchmark result = run_first_token_benchmark(*loaded, query, arguments.benchmark.repetitions);
  print(arguments.json ? Lines{first_token_json(*loaded->plan(), result, loaded->engine().device_name())}
                       : describe_first_token(*loaded->plan(), result));
  return 0;
}

int bench_reply(const Arguments& arguments) {
  service::Query query = query_for(arguments, read_input(arguments.input));
  query.max_tokens = arguments.benchmark.decode_tokens;
  service::Config config = arguments;
  config.options.thinking = false;
  const auto loaded = service::load(config, progress_for(arguments));
  const ReplyBenchmark result = run_reply_benchmark(*loaded, std::move(query), arguments.benchmark.repetitions);
  print(arguments.json ? Lines{reply_benchmark_json(*loaded->plan(), result, loaded->engine().device_name())}
                       : describe_reply_benchmark(result));
  return 0;
}

int bench_depths(const Arguments& arguments) {
  const Progress progress = progress_for(arguments);
  service::Config config = arguments;
  config.settings = for_benchmark(config.settings, arguments.benchmark);
  service::PreparedModel prepared = service::prepare(std::move(config), progress);
  const double bandwidth = open_device(prepared.plan.device)->measure_read_bandwidth();
  const auto loaded = service::load(std::move(prepared), progress);
  const BenchmarkResult result = run_benchmark(*loaded, bandwidth, arguments.benchmark, progress);
  print(arguments.json ? Lines{benchmark_json(*loaded->plan(), result, loaded->engine().device_name())}
                       : describe_benchmark(result));
  return 0;
}

}  // namespace

int bench(const Arguments& arguments) {
  const Settings& settings = arguments.settings;
  const bool has_text = arguments.input.given();
  const bool compresses = settings.compression.mode != Compression::off;
  if (!has_text && settings.policy == Policy::drafter)
    fail("a scorer needs real text, and bench has none; tidepool eval gives its speed");
  if (compresses && (!has_text || settings.draft.is_named()))
    fail("compression is timed on real text and by itself; give -f, and no --draft");
  if (!has_text) return bench_depths(arguments);
  const bool approximates = compresses || settings.prefill.mode != Prefill::exact;
  if (approximates && !settings.draft.is_named()) return bench_first_token(arguments);
  if (settings.draft.source == DraftSettings::kOff)
    fail("bench takes text only for a comparison; add --draft, --kvflash-prefill or --prefill-compression");
  return bench_reply(arguments);
}

}  // namespace tidepool::cli

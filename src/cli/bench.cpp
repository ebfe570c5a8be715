#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/conversation.h"

namespace tidepool::cli {
namespace {

Engine load(const Checkpoint& checkpoint, PlannedModel planned, const Progress& progress) {
  announce(planned);
  return {std::move(planned.model), Tokenizer(checkpoint), planned.plan, progress};
}

int bench_first_token(const Arguments& arguments, const Checkpoint& checkpoint) {
  const Conversation conversation(arguments, checkpoint);
  const std::string text = read_input(arguments.input);
  const Progress progress = progress_for(arguments);
  Engine engine = load(checkpoint, plan_model(checkpoint, arguments.settings, progress), progress);
  std::optional<Compressor> compressor;
  if (engine.plan().compresses()) compressor.emplace(engine);
  const auto make_request = [&](bool exact, const std::string& salt) {
    Request request = exact || !compressor
                          ? conversation.request_for(text)
                          : conversation.request_for(text, *compressor, {.salt = salt, .progress = progress});
    request.progress = progress;
    return request;
  };
  const FirstTokenBenchmark result = run_first_token_benchmark(engine, make_request, arguments.benchmark.repetitions);
  print(arguments.json ? Lines{first_token_json(engine.plan(), result, engine.device_name())}
                       : describe_first_token(engine.plan(), result));
  return 0;
}

int bench_reply(Arguments arguments, const Checkpoint& checkpoint) {
  if (!arguments.settings.draft.source)
    fail("bench takes text only for a comparison; add --draft, --kvflash-prefill or --prefill-compression");
  arguments.thinking = false;
  arguments.max_tokens = arguments.benchmark.decode_tokens;
  const Request request = Conversation(arguments, checkpoint).request_for(read_input(arguments.input));
  const Progress progress = progress_for(arguments);
  Engine engine = load(checkpoint, plan_model(checkpoint, arguments.settings, progress), progress);
  const ReplyBenchmark result = run_reply_benchmark(engine, request, arguments.benchmark.repetitions);
  print(arguments.json ? Lines{reply_benchmark_json(engine.plan(), result, engine.device_name())}
                       : describe_reply_benchmark(result));
  return 0;
}

}  // namespace

int bench(const Arguments& arguments) {
  const Progress progress = progress_for(arguments);
  Settings settings = arguments.settings;
  const int needed = arguments.benchmark.window();
  if (!arguments.input.given() && settings.context && settings.context < needed)
    fail("this benchmark needs a window of {} tokens; raise --max-ctx or leave it out", needed);
  if (!arguments.input.given() && settings.policy == Policy::drafter)
    fail("a scorer needs real text, and bench has none; tidepool eval gives its speed");
  const bool compresses = settings.compression.mode != Compression::off;
  if (compresses && (!arguments.input.given() || settings.draft.source))
    fail("compression is timed on real text and by itself; give -f, and no --draft");
  const Checkpoint checkpoint = Checkpoint::open(arguments.model, progress);
  const bool approximate = compresses || settings.prefill.mode != Prefill::exact;
  if (arguments.input.given())
    return approximate && !settings.draft.source ? bench_first_token(arguments, checkpoint)
                                                 : bench_reply(arguments, checkpoint);
  const Sampling sampling = with_defaults(arguments.sampling, recommended_sampling(checkpoint));

  // Each round may keep a whole draft.
  const int room = settings.draft.source ? arguments.benchmark.decode_tokens * kMaxDraftDepth : 0;
  settings.context = settings.context.value_or(needed + room);
  PlannedModel planned = plan_model(checkpoint, settings, progress);
  const double bandwidth = open_device(planned.plan.device)->measure_read_bandwidth();
  Engine engine = load(checkpoint, std::move(planned), progress);
  log_info("device   {}", engine.device_name());
  const BenchmarkResult result = run_benchmark(engine, bandwidth, arguments.benchmark, sampling, progress);
  print(arguments.json ? Lines{benchmark_json(engine.plan(), result, engine.device_name())}
                       : describe_benchmark(result));
  return 0;
}

}  // namespace tidepool::cli

#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "engine/chat_request.h"

namespace tidepool::cli {
namespace {

Engine load(const Checkpoint& checkpoint, PlannedModel planned, const Progress& progress) {
  announce(planned);
  return {std::move(planned.model), Tokenizer(checkpoint), planned.plan, progress};
}

int bench_reply(const Arguments& arguments, const Checkpoint& checkpoint, const Sampling& sampling) {
  if (!arguments.settings.draft.source) fail("bench takes text only to compare a drafter with none; add --draft");
  const Tokenizer tokenizer(checkpoint);
  const std::string text = read_input(arguments.input);
  Request request = arguments.input.raw ? Request{tokenizer.with_bos(tokenizer.encode(text, Specials::parse))}
                                        : chat_request(tokenizer, ChatTemplate(checkpoint),
                                                       std::vector<ChatMessage>{{"user", text}}, false);
  request.max_tokens = arguments.benchmark.decode_tokens;
  request.sampling = sampling;
  const Progress progress = progress_for(arguments);
  Engine engine = load(checkpoint, plan_model(checkpoint, arguments.settings, progress), progress);
  const ReplyBenchmark result = run_reply_benchmark(engine, request, arguments.benchmark.repetitions);
  print(arguments.json ? Lines{reply_benchmark_json(engine.plan(), result, engine.device().name())}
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
  const Checkpoint checkpoint = Checkpoint::open(arguments.model, progress);
  const Sampling sampling = with_defaults(arguments.sampling, recommended_sampling(checkpoint));
  if (arguments.input.given()) return bench_reply(arguments, checkpoint, sampling);

  // Each round may keep a whole draft.
  const int room = settings.draft.source ? arguments.benchmark.decode_tokens * kMaxDraftDepth : 0;
  settings.context = settings.context.value_or(needed + room);
  PlannedModel planned = plan_model(checkpoint, settings, progress);
  const double bandwidth = open_device(planned.plan.device)->measure_read_bandwidth();
  Engine engine = load(checkpoint, std::move(planned), progress);
  log_info("device   {}", engine.device().name());
  const BenchmarkResult result = run_benchmark(engine, bandwidth, arguments.benchmark, sampling, progress);
  print(arguments.json ? Lines{benchmark_json(engine.plan(), result, engine.device().name())}
                       : describe_benchmark(result));
  return 0;
}

}  // namespace tidepool::cli

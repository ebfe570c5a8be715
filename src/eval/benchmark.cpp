#include "eval/benchmark.h"

#include <random>

#include "base/error.h"
#include "base/stopwatch.h"
#include "engine/draft/drafters.h"

namespace tidepool {
namespace {

constexpr int kWarmUpTokens = 64;
constexpr double kMeteredSeconds = 2;

Speed summarize(std::vector<double> speeds) {
  if (speeds.empty()) return {};
  std::sort(speeds.begin(), speeds.end());
  return {(speeds[speeds.size() / 2] + speeds[(speeds.size() - 1) / 2]) / 2, speeds.front(), speeds.back()};
}

size_t weight_bytes_per_step(const Model& model) {
  size_t bytes = model.head.source.bytes();
  for (const Layer& layer : model.layers) {
    for (const Linear* linear : {&layer.mixer_in, &layer.mixer_out, &layer.gate_up, &layer.down})
      bytes += linear->source.bytes();
    if (!layer.mixture) continue;
    const Mixture& mixture = *layer.mixture;
    const auto& [routing, experts] = mixture.experts.source;
    bytes += mixture.router.source.bytes() + routing.used * experts.front().bytes() +
             (routing.shared != SharedExpert::none ? experts.back().bytes() : 0);
  }
  return bytes;
}

// Feeds sequence 0 with random tokens. The methods return the seconds taken.
class Feeder {
 public:
  Feeder(Runner& runner, const Sampling& sampling) : runner_(runner), sampling_(sampling) {}

  double prefill(int tokens, const Progress& progress = {}) {
    const Stopwatch watch;
    const KvConfig& kv = runner_.limits().kv;
    const int sparse_end = kv.prefill.sparse_end(runner_.length(0) + tokens);
    for (int done = 0; done < tokens;) {
      const int held = runner_.length(0);
      const int count = std::min(kv.step_rows, held < sparse_end ? sparse_end - held : tokens - done);
      done += count;
      step(SpanKind::prompt, count, done == tokens, kv.prefill.is_sparse(held, sparse_end));
      if (progress) progress("filling the context", done, tokens);
    }
    return watch.seconds();
  }

  double decode(int tokens, int steps_ahead = 0) {
    const Stopwatch watch;
    rescore();
    while (tokens > 0) {
      const int run = std::min({tokens, 1 + steps_ahead, kChunkTokens - runner_.length(0) % kChunkTokens});
      step(SpanKind::reply, 1, true, false, run - 1);
      tokens -= run;
    }
    return watch.seconds();
  }

  // Each round starts from a random token, fills the draft up with others, and keeps its deepest branch.
  double speculate(Drafter& drafter, int width, int rounds, DepthResult& result) {
    Job job{.request = {.sampling = sampling_}};
    job.number = jobs_++;
    job.tokens.assign(history_.begin(), history_.begin() + runner_.length(0));
    int agreed = 0;
    result.drafting_seconds = 0;
    const Stopwatch watch;
    for (int round = 0; round < rounds; ++round) {
      job.computed = runner_.length(0);
      job.tokens.push_back(any_token());
      const Stopwatch drafting;
      Draft draft = drafter.propose(job, width);
      result.drafting_seconds += drafting.seconds() / rounds;
      while (draft.guesses() < width) draft.add(any_token(), draft.rows() - 1);

      std::vector<SampleRow> samples;
      int deepest = 0;
      for (int row = 0; row < draft.rows(); ++row) {
        samples.push_back(unedited_sample_row(sampling_, job.tokens.size() + draft.depth(row)));
        deepest = draft.depth(row) >= draft.depth(deepest) ? row : deepest;
      }
      const SequenceInput rows{.kind = SpanKind::draft, .tokens = draft.tokens, .parents = draft.parents};
      runner_.forward({&rows, 1}, samples);
      const std::vector<Token> sampled = runner_.read_samples();
      for (int row = 0; (row = draft.child(row, sampled[row])) > 0;) ++agreed;
      uint64_t path = 0;
      for (int row = deepest; row >= 0; row = draft.parents[row]) path |= uint64_t{1} << row;
      runner_.accept(0, path);
      for (int row = 1; row <= deepest; ++row) {
        if ((path >> row & 1) != 0) job.tokens.push_back(draft.tokens[row]);
      }
    }
    runner_.synchronize();
    result.tokens_per_step = 1 + static_cast<double>(agreed) / rounds;
    return watch.seconds();
  }

  // The qk policy's choice, which decoding makes now and then.
  double rescore() {
    if (!runner_.limits().kv.summarized()) return 0;
    runner_.synchronize();
    const Stopwatch watch;
    runner_.kv().rescore(0, runner_.length(0));
    runner_.synchronize();
    return watch.seconds();
  }

 private:
  Token any_token() { return std::uniform_int_distribution<Token>(0, runner_.model().vocabulary - 1)(random_); }

  void step(SpanKind kind, int count, bool sample, bool sparse = false, int steps_ahead = 0) {
    history_.resize(runner_.length(0));
    for (int i = 0; i < count; ++i) history_.push_back(any_token());
    const SequenceInput extension{
        .kind = kind, .tokens = std::span(history_).last(count), .outputs = sample ? 1 : 0, .sparse = sparse};
    std::vector<LogitEdit> edits;
    SampleRow row = sample_row(sampling_, history_, 0, edits);
    if (sample) {
      runner_.forward({&extension, 1}, {&row, 1}, edits);
      for (int i = 0; i < steps_ahead; ++i) {
        row.noise_key = unedited_sample_row(sampling_, history_.size() + 1).noise_key;
        history_.push_back(runner_.forward_sample(row, edits));
      }
      runner_.read_samples();
    } else {
      runner_.forward({&extension, 1});
      runner_.synchronize();
    }
  }

  Runner& runner_;
  const Sampling& sampling_;
  std::vector<Token> history_;
  std::mt19937 random_{1};
  uint64_t jobs_ = 0;
};

}  // namespace

BenchmarkResult run_benchmark(Engine& engine, double read_bytes_per_second, const BenchmarkRequest& request,
                              const Sampling& sampling, const Progress& progress) {
  Runner& runner = engine.runner();
  const int width = engine.plan().draft_width;
  const std::unique_ptr<Drafter> drafter = make_drafter(runner, engine.plan());
  BenchmarkResult result{.read_bytes_per_second = read_bytes_per_second};
  result.decode_limit = result.read_bytes_per_second / static_cast<double>(weight_bytes_per_step(runner.model()));

  // The first steps pay for loading kernels and recording the graph.
  Feeder feeder(runner, sampling);
  runner.rewind(0, {});
  feeder.prefill(std::min(kWarmUpTokens, request.window() - 1));
  feeder.decode(1);
  runner.rewind(0, {});

  double fill_seconds = 0;
  for (const int depth : request.depths) {
    fill_seconds += feeder.prefill(depth - runner.length(0), progress);
    const Snapshot start = runner.snapshot(0);
    const auto repeat = [&](std::string_view task, int tokens, const auto& run) {
      std::vector<double> speeds;
      for (int i = 0; i < request.repetitions && tokens > 0; ++i) {
        runner.synchronize();
        speeds.push_back(tokens / run(tokens));
        runner.rewind(0, start);
        if (progress) progress(task, i + 1, request.repetitions);
      }
      return summarize(speeds);
    };
    const Speed prefill =
        repeat("timing prefill", request.prompt_tokens, [&](int tokens) { return feeder.prefill(tokens); });
    const double rescore_seconds = feeder.rescore();
    const PagingStats before = runner.read_stats();
    const double joules_before = engine.read_joules().value_or(0);
    const Stopwatch decoding;
    const int ahead = sampling.penalizes() ? 0 : engine.plan().steps_ahead;
    const Speed decode =
        repeat("timing decode", request.decode_tokens, [&](int tokens) { return feeder.decode(tokens, ahead); });
    const double joules = decoding.seconds() < kMeteredSeconds ? 0 : engine.read_joules().value_or(0) - joules_before;
    const bool exact =
        before.blocks_visible == 0 &&
        (request.decode_tokens == 0 || depth + request.decode_tokens <= runner.limits().kv.first_partial_position());
    DepthResult& at = result.depths.emplace_back(
        DepthResult{depth, fill_seconds, prefill, decode, runner.read_stats() - before, exact, rescore_seconds});
    at.block_density = before.block_density();
    if (joules > 0) at.tokens_per_joule = request.decode_tokens * request.repetitions / joules;
    if (!drafter) continue;
    const PagingStats before_rounds = runner.read_stats();
    const int reach = drafter->reach(width);
    const int rounds = std::min(request.decode_tokens, (runner.limits().kv.context - depth) / reach);
    at.rounds =
        repeat("timing drafts", rounds, [&](int count) { return feeder.speculate(*drafter, width, count, at); });
    at.round_paging = runner.read_stats() - before_rounds;
  }
  return result;
}

ReplyBenchmark run_reply_benchmark(Engine& engine, Request request, int repetitions) {
  ReplyBenchmark result;
  std::vector<double> plain;
  std::vector<double> drafted;
  for (int i = 0; i < 2 * repetitions; ++i) {
    request.speculate = i % 2 == 1;
    const Reply reply = engine.generate(request);
    if (reply.decode_steps == 0) fail("the model ended its reply at once, so there is nothing to time; try other text");
    (request.speculate ? drafted : plain).push_back(reply.decode_tokens_per_second());
    result.tokens_per_step = reply.tokens_per_step();
    result.tokens = static_cast<int>(reply.tokens.size());
  }
  result.plain = summarize(plain);
  result.drafted = summarize(drafted);
  return result;
}

FirstTokenBenchmark run_first_token_benchmark(Engine& engine,
                                              const std::function<Request(bool, const std::string&)>& make_request,
                                              int repetitions) {
  // The first steps pay for loading kernels and recording the graph.
  engine.generate({.prompt = std::vector<Token>(kWarmUpTokens), .max_tokens = 2});
  FirstTokenBenchmark result;
  std::vector<double> exact_times;
  std::vector<double> times;
  for (int i = 0; i < 2 * repetitions; ++i) {
    const bool exact = i % 2 == 0;
    engine.clear_cache();
    const Stopwatch watch;
    Request request = make_request(exact, std::to_string(i));
    request.cache_salt = std::to_string(i);
    request.exact_prefill = exact;
    request.max_tokens = 1;
    result.reply = engine.generate(request);
    (exact ? exact_times : times).push_back(watch.seconds());
    if (exact) result.exact_tokens = result.reply.prompt_tokens;
  }
  result.exact_seconds = summarize(exact_times).median;
  result.seconds = summarize(times).median;
  return result;
}

}  // namespace tidepool

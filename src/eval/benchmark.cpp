#include "eval/benchmark.h"

#include <algorithm>
#include <random>
#include <utility>

#include "base/error.h"
#include "base/stopwatch.h"
#include "plan/expected_speed.h"

namespace tidepool {
namespace {

constexpr int kWarmUpTokens = 64;
constexpr int kWarmUpSteps = 4;
constexpr double kMeteredSeconds = 2;
// A reply of n decode steps follows a prompt's last token, and ends with a token that no step computes.
constexpr int kTokensAroundDecode = 2;
constexpr int kQuotedTokens = 32;  // a match that lets lookup draft at any width
constexpr int kLeastCopiedText = 2 * kQuotedTokens;

Speed summarize(std::vector<double> speeds) {
  if (speeds.empty()) return {};
  std::sort(speeds.begin(), speeds.end());
  return {(speeds[speeds.size() / 2] + speeds[(speeds.size() - 1) / 2]) / 2, speeds.front(), speeds.back()};
}

// The first steps pay for loading kernels and recording graphs.
void warm_up(service::Service& service) {
  const int prompt_tokens = std::min(kWarmUpTokens, service.context_length() / 2);
  service.generate({.prompt = std::vector<Token>(prompt_tokens),
                    .max_tokens = 1 + kWarmUpSteps,
                    .ignore_eos = true,
                    .write_cache = false,
                    .speculate = false});
}

// A context of random tokens that grows from depth to depth, and the queries that are timed at its end.
class DepthBenchmark {
 public:
  DepthBenchmark(service::Service& service, const BenchmarkRequest& request, const Progress& progress)
      : service_(service), plan_(*service.plan()), request_(request), progress_(progress) {}

  DepthResult measure(int depth) {
    fill(depth);
    DepthResult result{.depth = depth, .fill_seconds = fill_seconds_};
    time_prefill(result);
    const PagingStats of_prefills = totals().paging;
    result.block_density = of_prefills.block_density();
    result.exact = of_prefills.blocks_visible == 0;
    time_decode(result);
    if (plan_.draft.width > 0) time_rounds(result);
    return result;
  }

 private:
  int depth() const { return static_cast<int>(context_.size()); }
  int room() const { return service_.context_length() - depth(); }
  EngineTotals totals() { return service_.engine().status().totals; }
  int below(int bound) { return std::uniform_int_distribution(0, bound - 1)(random_); }
  Token any_token() { return below(service_.engine().model().vocabulary); }

  std::vector<Token> context_and_random(int tokens) {
    std::vector<Token> text = context_;
    std::generate_n(std::back_inserter(text), tokens, [&] { return any_token(); });
    return text;
  }

  static service::Query timed_query(std::vector<Token> prompt, int max_tokens) {
    return {.prompt = std::move(prompt),
            .max_tokens = max_tokens,
            .ignore_eos = true,
            .write_cache = false,
            .speculate = false};
  }

  // `run` returns a speed.
  template <typename Run>
  Speed repeat(std::string_view task, const Run& run) {
    std::vector<double> speeds;
    for (int i = 0; i < request_.repetitions; ++i) {
      speeds.push_back(run());
      if (progress_) progress_(task, i + 1, request_.repetitions);
    }
    return summarize(speeds);
  }

  void fill(int tokens) {
    if (tokens == depth()) return;
    context_ = context_and_random(tokens - depth());
    service::Query query = service::warming(context_);
    query.progress = progress_;
    fill_seconds_ += service_.generate(query).reply.prefill_seconds;
  }

  void time_prefill(DepthResult& result) {
    const int tokens = std::min(request_.prompt_tokens, room() - 1);
    if (tokens == 0) return;
    result.prefill = repeat("timing prefill", [&] {
      const Reply reply = service_.generate(timed_query(context_and_random(tokens), 1)).reply;
      return reply.prefill_tokens / reply.prefill_seconds;
    });
  }

  // A step that runs ahead takes the sampled token, so only the token that begins each run of them can be forced.
  service::Query decode_query(int steps) {
    service::Query query = timed_query(context_and_random(1), 1 + steps);
    const int run = service_.options().sampling.penalizes() ? 1 : 1 + plan_.steps_ahead;
    for (int i = 0; i < steps; ++i) {
      if ((depth() + 1 + i) % run == 0) query.forced_tokens[i] = any_token();
    }
    return query;
  }

  void time_decode(DepthResult& result) {
    const int steps = std::min(request_.decode_tokens, room() - kTokensAroundDecode);
    if (steps == 0) return;
    const std::optional<double> joules_before = service_.engine().read_joules();
    const Stopwatch watch;
    result.decode = repeat("timing decode", [&] {
      const Reply reply = service_.generate(decode_query(steps)).reply;
      result.paging += reply.paging;
      result.exact &= reply.partial_steps == 0;
      if (reply.rescores > 0) result.rescore_seconds = reply.rescore_seconds / reply.rescores;
      return reply.decode_tokens_per_second();
    });
    if (!joules_before || watch.seconds() < kMeteredSeconds) return;
    if (const double joules = service_.engine().read_joules().value_or(0) - *joules_before; joules > 0)
      result.tokens_per_joule = (1 + steps) * request_.repetitions / joules;
  }

  // The prompt ends by quoting some of the context, and the reply is forced to copy on. So its tokens are as varied as
  // the context's, and yet lookup has a whole draft for every round.
  service::Query copying_query(int source_tokens, int reply_tokens) {
    std::vector<Token> text = context_and_random(source_tokens - depth());
    const int from = below(source_tokens / 2);
    for (int i = 0; i < kQuotedTokens + reply_tokens; ++i) text.push_back(text[from + i]);
    service::Query query = timed_query({text.begin(), text.end() - reply_tokens}, reply_tokens);
    for (int i = 0; i < reply_tokens; ++i) query.forced_tokens[i] = text[source_tokens + kQuotedTokens + i];
    query.speculate = true;
    return query;
  }

  // Drafts narrow as a reply nears its limit. So the limit allows for every candidate to be accepted, and the reply is
  // cancelled once it has had its rounds.
  void time_rounds(DepthResult& result) {
    const int source_tokens = std::max(depth(), kLeastCopiedText);
    const int round_tokens = 1 + plan_.draft.width;
    const int reply_room = service_.context_length() - source_tokens - kQuotedTokens;
    const int rounds = std::min(request_.decode_tokens, (reply_room - 1) / round_tokens);
    if (rounds <= 0) return;
    result.rounds = repeat("timing drafts", [&] {
      service::Query query = copying_query(source_tokens, 1 + rounds * round_tokens);
      query.cancelled = [this, last = passes(totals()) + 1 + rounds] { return passes(totals()) >= last; };
      const Reply reply = service_.generate(query).reply;
      const int done = reply.decode_steps - reply.accepted_tokens;
      result.drafting_seconds = reply.drafting_seconds / done;
      result.tokens_per_step = reply.tokens_per_step();
      result.round_paging += reply.paging;
      return done / reply.decode_seconds;
    });
  }

  // The steps that have yielded tokens.
  static uint64_t passes(const EngineTotals& totals) { return totals.generated_tokens - totals.accepted_tokens; }

  service::Service& service_;
  const Plan& plan_;
  const BenchmarkRequest& request_;
  const Progress& progress_;
  std::mt19937 random_{1};
  std::vector<Token> context_;
  double fill_seconds_ = 0;
};

}  // namespace

Settings for_benchmark(Settings settings, const BenchmarkRequest& request) {
  const int deepest = request.depths.back();
  // Within a given length, the deepest queries may have to be a token or two shorter.
  const int least = deepest + std::max({request.prompt_tokens, request.decode_tokens, 1 + kTokensAroundDecode});
  if (settings.context && settings.context < least)
    fail("this benchmark needs a context length of {} tokens; raise --max-ctx or leave it out", least);
  const int for_drafts = kLeastCopiedText + kQuotedTokens + request.decode_tokens * kMaxDraftDepth;
  settings.context =
      settings.context.value_or(least + kTokensAroundDecode + (settings.draft.is_named() ? for_drafts : 0));
  // A query that goes on within a cached chunk writes to a copy of it.
  const auto within_chunk = [](int depth) { return depth % kChunkTokens != 0; };
  if (!settings.live_tokens && std::ranges::any_of(request.depths, within_chunk))
    settings.live_tokens = *settings.context + kChunkTokens;
  if (!settings.draft.is_named()) settings.draft.source = DraftSettings::kOff;
  settings.draft.fixed_width = true;
  settings.cache.folder.reset();
  return settings;
}

BenchmarkResult run_benchmark(service::Service& service, double read_bytes_per_second, const BenchmarkRequest& request,
                              const Progress& progress) {
  const auto weight_bytes = static_cast<double>(weight_bytes_per_step(service.engine().model()));
  BenchmarkResult result{.read_bytes_per_second = read_bytes_per_second,
                         .decode_limit = read_bytes_per_second / weight_bytes};
  warm_up(service);
  DepthBenchmark benchmark(service, request, progress);
  for (const int depth : request.depths) result.depths.push_back(benchmark.measure(depth));
  return result;
}

ReplyBenchmark run_reply_benchmark(service::Service& service, service::Query query, int repetitions) {
  query.seed = service.options().seed.value_or(0);  // so that all replies are the same
  ReplyBenchmark result;
  std::vector<double> plain;
  std::vector<double> drafted;
  for (int i = 0; i < 2 * repetitions; ++i) {
    query.speculate = i % 2 == 1;
    const Reply reply = service.generate(query).reply;
    if (reply.decode_steps == 0) fail("the model ended its reply at once, so there is nothing to time; try other text");
    (query.speculate ? drafted : plain).push_back(reply.decode_tokens_per_second());
    result.tokens_per_step = reply.tokens_per_step();
    result.tokens = static_cast<int>(reply.tokens.size());
  }
  result.plain = summarize(plain);
  result.drafted = summarize(drafted);
  return result;
}

FirstTokenBenchmark run_first_token_benchmark(service::Service& service, const service::Query& query, int repetitions) {
  warm_up(service);
  FirstTokenBenchmark result;
  std::vector<double> exact_times;
  std::vector<double> times;
  for (int i = 0; i < 2 * repetitions; ++i) {
    const bool exact = i % 2 == 0;
    service::Query own = query;
    own.max_tokens = 1;
    own.cache_salt = std::to_string(i);
    own.exact_prefill = exact;
    if (exact) own.compression = Compression::off;
    service.clear_cache();
    const Stopwatch watch;
    result.reply = service.generate(own).reply;
    (exact ? exact_times : times).push_back(watch.seconds());
    if (exact) result.exact_tokens = result.reply.prompt_tokens;
  }
  result.exact_seconds = summarize(exact_times).median;
  result.seconds = summarize(times).median;
  return result;
}

}  // namespace tidepool

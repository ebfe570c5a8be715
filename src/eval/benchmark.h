#pragma once

#include <optional>
#include <vector>

#include "service/service.h"

namespace tidepool {

struct BenchmarkRequest {
  std::vector<int> depths = {0};  // tokens of context, in ascending order
  int prompt_tokens = 512;
  int decode_tokens = 128;
  int repetitions = 3;
};

struct Speed {
  double median = 0;  // tokens per second
  double slowest = 0;
  double fastest = 0;
};

struct DepthResult {
  int depth = 0;
  double fill_seconds = 0;  // to prefill the context, from empty
  Speed prefill;
  Speed decode;
  PagingStats paging;  // while decoding
  bool exact = true;
  double rescore_seconds = 0;  // of one choice of chunks, under the qk policy

  // With a drafter: rounds of drafting at full width, verifying and accepting, by the second.
  Speed rounds;
  double drafting_seconds = 0;  // of one round
  double tokens_per_step = 1;
  PagingStats round_paging;

  double block_density = 1;                // of the fill and the timed prompts
  std::optional<double> tokens_per_joule;  // of decoding, if the device has a meter and that took long enough
};

struct BenchmarkResult {
  std::vector<DepthResult> depths;
  double read_bytes_per_second = 0;
  double decode_limit = 0;  // tokens per second, if a step did nothing but read the weights
};

// The user's settings with a context length that suits the benchmark, drafts always at full width, and no disk cache.
Settings for_benchmark(Settings settings, const BenchmarkRequest& request);

// Times queries as any client's are served. The context is prefilled once, into the prefix cache, and each timed query
// goes on from there and leaves the cache as it was. Tokens are random, and decoded ones are forced to be, since a
// reply that fell into a loop would ask for the same pages and experts again and again. Measure the bandwidth before
// the model loads, since that takes memory which the plan does not count.
BenchmarkResult run_benchmark(service::Service& service, double read_bytes_per_second, const BenchmarkRequest& request,
                              const Progress& progress);

struct ReplyBenchmark {
  Speed plain;
  Speed drafted;
  double tokens_per_step = 1;
  int tokens = 0;  // of one reply
};

// Answers a real query with and without the drafter, alternately. A drafter with feature taps follows the text in both.
ReplyBenchmark run_reply_benchmark(service::Service& service, service::Query query, int repetitions);

struct FirstTokenBenchmark {
  double exact_seconds = 0;  // medians, with tokenizing and scoring
  double seconds = 0;
  int exact_tokens = 0;  // of the prompt
  Reply reply;           // the last of the approximate ones
};

// Times the first token under the service's settings and with an exact prefill of the whole prompt, alternately. Each
// run has a salt of its own, so nothing is reused.
FirstTokenBenchmark run_first_token_benchmark(service::Service& service, const service::Query& query, int repetitions);

}  // namespace tidepool

#pragma once

#include <algorithm>
#include <vector>

#include "engine/engine.h"

namespace tidepool {

struct BenchmarkRequest {
  std::vector<int> depths = {0};  // tokens of context, in ascending order
  int prompt_tokens = 512;
  int decode_tokens = 128;
  int repetitions = 3;

  int window() const { return depths.back() + std::max({prompt_tokens, decode_tokens, 1}); }
};

struct Speed {
  double median = 0;  // tokens per second
  double slowest = 0;
  double fastest = 0;
};

struct DepthResult {
  int depth = 0;
  double fill_seconds = 0;  // to read the context, from empty
  Speed prefill;
  Speed decode;
  PagingStats paging;  // while decoding
  bool exact = true;
  double rescore_seconds = 0;  // under the qk policy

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

// The context is really read, and every token is random, the decoded ones too, but where a step runs ahead and takes
// the sampled one. So keys differ from page to page, and no two steps ask the same query.
// Measure the bandwidth before the model loads, since that takes memory which the plan does not count.
BenchmarkResult run_benchmark(Engine& engine, double read_bytes_per_second, const BenchmarkRequest& request,
                              const Sampling& sampling, const Progress& progress);

struct ReplyBenchmark {
  Speed plain;
  Speed drafted;
  double tokens_per_step = 1;
  int tokens = 0;  // of one reply
};

// Answers a real request with and without the drafter, in turn. A drafter with a bridge follows the text in both.
ReplyBenchmark run_reply_benchmark(Engine& engine, Request request, int repetitions);

struct FirstTokenBenchmark {
  double exact_seconds = 0;  // medians, with tokenizing and scoring
  double seconds = 0;
  int exact_tokens = 0;  // of the prompt
  Reply reply;           // the last of the approximate ones
};

// Times the first token under the engine's settings and with an exact prefill of the whole prompt, in turn. Each run
// has a salt of its own, so nothing is reused.
FirstTokenBenchmark run_first_token_benchmark(
    Engine& engine, const std::function<Request(bool exact, const std::string& salt)>& make_request, int repetitions);

}  // namespace tidepool

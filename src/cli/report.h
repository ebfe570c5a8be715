#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "engine/engine.h"
#include "eval/benchmark.h"
#include "eval/evaluation.h"

// What the commands say, for people as lines and for programs as JSON.
namespace tidepool::cli {

using Lines = std::vector<std::string>;

Lines describe_model(const Model& model);
Lines describe_reply(const Plan& plan, const Reply& reply);
Lines describe_benchmark(const BenchmarkResult& result);
Lines describe_reply_benchmark(const ReplyBenchmark& result);
Lines describe_first_token(const Plan& plan, const FirstTokenBenchmark& result);
std::string describe_compression(const Compressed& compressed);
Lines describe_evaluation(const eval::Result& result);

std::string inspect_json(const Model& model, const Plan& plan);
std::string tokens_json(std::span<const Token> tokens);
std::string reply_json(const Plan& plan, const Reply& reply, std::string_view text, uint64_t seed);
std::string benchmark_json(const Plan& plan, const BenchmarkResult& result, std::string_view device);
std::string reply_benchmark_json(const Plan& plan, const ReplyBenchmark& result, std::string_view device);
std::string first_token_json(const Plan& plan, const FirstTokenBenchmark& result, std::string_view device);
std::string compression_json(const Request& request, std::string_view prompt);
std::string evaluation_json(const eval::Result& result);

struct TypeShare {
  std::string_view type;
  int tensors = 0;
  size_t bytes = 0;
};

// The file's tensors by type, the largest share first.
std::vector<TypeShare> tensor_type_shares(const Model& model);

}  // namespace tidepool::cli

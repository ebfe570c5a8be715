#include "engine/sampling.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/log.h"
#include "model/families/reader.h"
#include "model/step.h"

namespace tidepool {
namespace {

// Finite, so that a row always has a largest logit.
constexpr float kSuppressingBias = -1e9F;
// A row's edits must also hold a request's own biases and penalties.
constexpr size_t kMostSuppressed = kMaxEditsPerRow / 2;

void suppress_listed(const nlohmann::json& list, const Checkpoint& checkpoint, Sampling& sampling) {
  std::vector<Token> tokens;
  for (const nlohmann::json& id : list) {
    if (id.is_number_integer() && id >= 0 && id <= INT32_MAX) tokens.push_back(id.get<Token>());
  }
  if (!tokens.empty())
    suppress(tokens, Reader(checkpoint).tensor({"token_embd.weight", "embed_tokens.weight"}).rows, sampling);
}

}  // namespace

double log_sum_exp(std::span<const float> logits) {
  const float peak = *std::max_element(logits.begin(), logits.end());
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - peak);
  return peak + std::log(sum);
}

Logprobs logprobs_of(Logprob chosen, std::span<const DraftCandidate> candidates, int top) {
  std::vector<DraftCandidate> likeliest(std::min<size_t>(top, candidates.size()));
  std::ranges::partial_sort_copy(candidates, likeliest, is_likelier);
  Logprobs result{.chosen = chosen};
  for (const auto& [token, logprob] : likeliest) result.top.push_back({token, logprob});
  return result;
}

void suppress(std::span<const Token> tokens, int vocabulary, Sampling& sampling) {
  if (tokens.size() > kMostSuppressed) {
    log_warning("of {} tokens to suppress, only the first {} are", tokens.size(), kMostSuppressed);
    tokens = tokens.first(kMostSuppressed);
  }
  for (const Token token : tokens) {
    if (token < vocabulary && sampling.logit_bias.size() < kMaxEditsPerRow)
      sampling.logit_bias[token] = kSuppressingBias;
  }
}

Sampling recommended_sampling(const Checkpoint& checkpoint) {
  const bool gguf = checkpoint.layout() == Checkpoint::Layout::gguf;
  const nlohmann::json sidecar = checkpoint.sidecar_json("generation_config.json");
  const nlohmann::json& source = gguf ? checkpoint.metadata() : sidecar;
  // A value out of range counts as absent.
  const auto find = [&](const char* gguf_key, const char* key, double low, double high) -> std::optional<float> {
    const auto found = source.find(gguf ? std::string("general.sampling.") + gguf_key : key);
    if (found == source.end() || !found->is_number() || !(*found >= low && *found <= high)) return {};
    return found->get<float>();
  };
  Sampling sampling{.temperature = find("temp", "temperature", 0, 100),
                    .top_p = find("top_p", "top_p", 1e-6, 1),
                    .min_p = find("min_p", "min_p", 0, 1),
                    .repetition_penalty = find("penalty_repeat", "repetition_penalty", 0.01, 100)};
  if (const auto top_k = find("top_k", "top_k", 0, 1 << 24)) sampling.top_k = static_cast<int>(*top_k);
  if (const auto found = sidecar.find("do_sample"); found != sidecar.end() && *found == false) sampling.temperature = 0;
  suppress_listed(member(source, gguf ? "tokenizer.ggml.suppress_tokens" : "suppress_tokens"), checkpoint, sampling);
  return sampling.temperature ? sampling : with_defaults(sampling, {.temperature = 0.7F, .top_k = 40, .top_p = 0.9F});
}

Sampling with_defaults(Sampling sampling, const Sampling& defaults) {
  for (const auto member :
       {&Sampling::temperature, &Sampling::top_p, &Sampling::min_p, &Sampling::repetition_penalty}) {
    if (!(sampling.*member)) sampling.*member = defaults.*member;
  }
  if (!sampling.top_k) sampling.top_k = defaults.top_k;
  for (const auto& [token, bias] : defaults.logit_bias) sampling.logit_bias[token] = bias;
  return sampling;
}

SampleRow sample_row(const Sampling& sampling, std::span<const Token> history, size_t prompt_tokens,
                     std::vector<LogitEdit>& edits) {
  const float repetition = sampling.repetition_penalty.value_or(1);
  const int room = kMaxEditsPerRow - static_cast<int>(sampling.logit_bias.size());
  std::map<Token, int> times_generated;
  if (sampling.penalizes()) {
    const size_t window = std::min<size_t>(history.size(), std::min(sampling.penalty_window, room));
    for (size_t i = history.size() - window; i < history.size(); ++i)
      times_generated[history[i]] += i >= prompt_tokens ? 1 : 0;
  }
  const auto first_edit = static_cast<int32_t>(edits.size());
  for (const auto& [token, times] : times_generated) {
    const float loss =
        times > 0 ? sampling.presence_penalty + sampling.frequency_penalty * static_cast<float>(times) : 0;
    const auto bias = sampling.logit_bias.find(token);
    edits.push_back({token, repetition, (bias != sampling.logit_bias.end() ? bias->second : 0) - loss});
  }
  for (const auto& [token, bias] : sampling.logit_bias) {
    if (!times_generated.contains(token)) edits.push_back({token, 1, bias});
  }
  SampleRow row = unedited_sample_row(sampling, history.size());
  row.first_edit = first_edit;
  row.edits = static_cast<int32_t>(edits.size()) - first_edit;
  return row;
}

SampleRow unedited_sample_row(const Sampling& sampling, size_t position) {
  return {.temperature = sampling.temperature.value_or(1),
          .top_k = sampling.top_k.value_or(0),
          .top_p = sampling.top_p.value_or(1),
          .min_p = sampling.min_p.value_or(0),
          .noise_key = sampling.seed * 0xd6e8feb86659fd93ULL + position * 0xca5a826395121157ULL};
}

}  // namespace tidepool

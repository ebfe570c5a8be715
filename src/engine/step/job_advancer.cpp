#include "engine/step/job_advancer.h"

namespace tidepool {
namespace {

void report_prefill(Job& job) {
  Reply& reply = job.reply;
  reply.prefill_seconds = job.age.seconds() - reply.queue_seconds;
  if (!job.finish && !job.prefilling() && job.max_tokens == 0) job.finish = Finish::length;
  if (!job.request.progress) return;
  job.guarded([&] {
    job.request.progress("prefilling the prompt", reply.prefill_tokens, reply.prefill_tokens + job.left_to_prefill());
  });
}

}  // namespace

void JobAdvancer::add_rows(Job& job, int rows) {
  const bool was_prefilling = job.prefilling();
  job.computed += rows;
  const bool at_save_point = !job.save_points.empty() && job.save_points.front() == job.computed;
  if (at_save_point) job.save_points.erase(job.save_points.begin());
  // Others may be waiting for the whole prompt, as when a request has several choices.
  if (at_save_point || (was_prefilling && !job.prefilling() && !stateful_)) {
    cache_.enter_all(job);
  } else if (job.computed / kChunkTokens > (job.computed - rows) / kChunkTokens) {
    cache_.enter_full_chunks(job);
  }
  if (was_prefilling && job.generated == 0) report_prefill(job);
}

void JobAdvancer::add_token(Job& job, const Sampled& sampled) const {
  const Request& request = job.request;
  Reply& reply = job.reply;
  reply.decode_seconds = job.age.seconds() - reply.queue_seconds - reply.prefill_seconds;
  if (job.generated < request.logit_rows) request.on_logits(sampled.logits);
  const auto forced = request.forced_tokens.find(job.generated);
  const bool is_forced = forced != request.forced_tokens.end();
  const Token token = is_forced ? forced->second : sampled.token;
  if (!is_forced && tokenizer_.ends_generation(token)) {
    job.finish = Finish::stop;
    return;
  }
  job.tokens.push_back(token);
  reply.tokens.push_back(token);
  ++job.generated;
  if (request.on_logprobs) request.on_logprobs(sampled.logprobs.value());
  if (request.on_token) request.on_token(token);
  if (job.tokens_left() == 0) {
    job.finish = Finish::length;
  } else if (!is_forced && job.length() >= context_length_) {
    job.finish = Finish::context_length;
  }
}

}  // namespace tidepool

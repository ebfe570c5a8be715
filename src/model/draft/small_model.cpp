#include "model/draft/small_model.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "model/embedding.h"

namespace tidepool {

SmallDraftModel::SmallDraftModel(const Setup& setup)
    : ChainDraftModel(setup, limits_for(setup.target_limits)),
      sampler_(setup.device, logits(), limits_for(setup.target_limits)),
      backlogs_(setup.target_limits.kv.sequences) {}

StepLimits SmallDraftModel::limits_for(const StepLimits& target) {
  return limits_beside(target, {.generated = kMaxDraftDepth, .output = 1});
}

void SmallDraftModel::plan(const Backend& backend, const Model& model, const StepLimits& target_limits,
                           Footprint& footprint) {
  const StepLimits limits = limits_for(target_limits);
  plan_layers(backend, model, limits, footprint);
  Sampler::plan(model, limits, footprint);
}

// The rows that this stores are overwritten later. Other state could not be, so a stateful model runs the whole chain
// so far as a draft each time.
std::vector<Token> SmallDraftModel::draft_chain(int sequence, int length, Token anchor,
                                                std::span<const SampleRow> samples) {
  catch_up(sequence);
  std::vector<Token> chain = {known(anchor)};
  const bool stateful = model().stateful();
  for (int depth = 0; depth < std::ssize(samples); ++depth) {
    const int first = stateful ? 0 : depth;
    StepInput input{.output_rows = {depth - first}, .samples = samples.subspan(depth, 1)};
    input.batch.add(stateful ? SpanKind::draft : SpanKind::reply, sequence, length + first,
                    std::span(chain).subspan(first));
    forward(input);
    chain.push_back(sampler_.read(1).front());
  }
  return {chain.begin() + 1, chain.end()};
}

void SmallDraftModel::follow(std::span<const Row> rows, std::span<const Span> spans) {
  StepInput prompts;
  for (const Span& span : spans) {
    const std::span<const Row> own = rows.subspan(span.first_row, span.rows);
    if (span.kind == SpanKind::reply) {
      for (const Row& row : own) put_off(span.sequence, row);
    } else if (span.kind == SpanKind::prompt) {
      catch_up(span.sequence);
      std::vector<Token> tokens;
      for (const Row& row : own) tokens.push_back(known(row.token));
      prompts.batch.add(SpanKind::prompt, span.sequence, span.start, tokens);
    }
  }
  if (!prompts.batch.rows().empty()) forward(prompts);
}

void SmallDraftModel::accept(std::span<const Row> rows, const AcceptedPath& path) {
  for (uint64_t left = path.rows; left != 0; left &= left - 1)
    put_off(path.span.sequence, rows[path.span.first_row + std::countr_zero(left)]);
}

void SmallDraftModel::forget(int sequence, int length) {
  Backlog& backlog = backlogs_[sequence];
  backlog.tokens.resize(std::clamp(length - backlog.start, 0, static_cast<int>(backlog.tokens.size())));
}

void SmallDraftModel::catch_up(int sequence) {
  const Backlog backlog = std::exchange(backlogs_[sequence], {});
  for (int done = 0, rows = 0; done < std::ssize(backlog.tokens); done += rows) {
    rows = std::min(static_cast<int>(backlog.tokens.size()) - done, kMaxDraftDepth);
    StepInput input;
    input.batch.add(SpanKind::reply, sequence, backlog.start + done, std::span(backlog.tokens).subspan(done, rows));
    forward(input);
  }
}

void SmallDraftModel::put_off(int sequence, const Row& row) {
  Backlog& backlog = backlogs_[sequence];
  if (backlog.tokens.empty()) backlog.start = row.position;
  backlog.tokens.push_back(known(row.token));
  if ((row.position + 1) % kChunkTokens == 0) catch_up(sequence);
}

void SmallDraftModel::forward(const StepInput& input) {
  run(input, Pass::drafter,
      {.begin = [&](const Step& step) { embed(layers().ops(), step.batch); },
       .head = model().head,
       .choose = [&](const Step& step) { sampler_.sample(step); }});
}

}  // namespace tidepool

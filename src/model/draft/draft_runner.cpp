#include "model/draft/draft_runner.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

namespace tidepool {

DraftRunner::DraftRunner(Device& device, Model& model, Stage& target, KvGroup& kv, const StepLimits& target_limits,
                         const Progress& progress)
    : model_(model),
      kv_(kv),
      limits_(limits_for(model, target_limits)),
      stage_(device, model, all_layers(model), limits_, progress, &target),
      unread_(limits_.kv.sequences) {}

// Past the dense length a drafter sees the first chunk and the newest tokens, so it needs no index.
StepLimits DraftRunner::limits_for(const Model& model, const StepLimits& target) {
  const int block = model.bridge ? model.bridge->block_rows : 0;
  StepLimits limits{.kv = target.kv,
                    .output_rows = std::max(block, 1),
                    .saved_states = target.saved_states,
                    .moves_text = target.moves_text};
  KvConfig& kv = limits.kv;
  const int most = kv.paged() ? kv.pool_tokens : kv.context;
  const int pages = std::max(std::min(kv.budget(), most) / kPageTokens - kChunkPages, Recall::kMinRecentPages);
  kv.recall = {.dense = std::min(kv.first_partial_position(), most), .recent_pages = pages};
  kv.generated_rows = model.bridge ? limits.output_rows : kMaxDraftDepth;
  kv.step_rows = std::max(kv.step_rows, kv.generated_rows);
  kv.pins = kv.drafts_by_index = false;
  kv.prefill = {};
  return limits;
}

std::vector<DraftCandidate> DraftRunner::guess_block(int sequence, int length, Token anchor) {
  const int rows = model_.bridge->block_rows;
  std::vector<Token> tokens(rows, model_.bridge->mask);
  tokens.front() = anchor;
  StepInput input{.output_rows = std::vector<int32_t>(rows), .guesses = true};
  input.batch.add(SpanKind::reply, sequence, length, tokens);
  std::iota(input.output_rows.begin(), input.output_rows.end(), 0);
  run(input);
  const std::vector<DraftCandidate> guesses = stage_.read_guesses(rows);
  return {guesses.begin() + kTopTokens, guesses.end()};
}

// The rows that this stores are overwritten later. Other state could not be, so such a model runs the whole chain
// so far as a draft each time.
std::vector<Token> DraftRunner::guess_chain(int sequence, int length, Token anchor,
                                            std::span<const SampleRow> samples) {
  catch_up(sequence);
  std::vector<Token> chain = {known(anchor)};
  const bool stateful = model_.stateful();
  for (int step = 0; step < std::ssize(samples); ++step) {
    const int first = stateful ? 0 : step;
    StepInput input{
        .output_rows = {step - first}, .samples = samples.subspan(step, 1), .continues = step > 0 && model_.bridge};
    input.batch.add(stateful ? SpanKind::draft : SpanKind::reply, sequence, length + first,
                    std::span(chain).subspan(first));
    run(input);
    chain.push_back(stage_.read_samples(1).front());
  }
  return {chain.begin() + 1, chain.end()};
}

void DraftRunner::follow(std::span<const Row> rows, std::span<const Span> spans) {
  StepInput prompts;
  for (const Span& span : spans) {
    if (span.kind == SpanKind::draft) continue;
    const std::span<const Row> own = rows.subspan(span.first_row, span.rows);
    if (model_.bridge) {
      stage_.carry(span.sequence, span.first_row + span.rows - 1);
    } else if (span.kind == SpanKind::reply) {
      for (const Row& row : own) note(span.sequence, row);
    } else {
      catch_up(span.sequence);
      std::vector<Token> tokens;
      for (const Row& row : own) tokens.push_back(known(row.token));
      prompts.batch.add(SpanKind::prompt, span.sequence, span.start, tokens);
    }
  }
  if (!prompts.batch.rows().empty()) run(prompts);
}

void DraftRunner::accept(std::span<const Row> rows, const AcceptedPath& path) {
  const Span& span = path.span;
  if (model_.bridge) {
    stage_.accept(path);
    stage_.carry(span.sequence, span.first_row + static_cast<int>(std::bit_width(path.rows)) - 1);
    return;
  }
  for (uint64_t left = path.rows; left != 0; left &= left - 1)
    note(span.sequence, rows[span.first_row + std::countr_zero(left)]);
}

void DraftRunner::note(int sequence, const Row& row) {
  Unread& unread = unread_[sequence];
  if (unread.tokens.empty()) unread.start = row.position;
  unread.tokens.push_back(known(row.token));
  if ((row.position + 1) % kChunkTokens == 0) catch_up(sequence);
}

void DraftRunner::forget(int sequence, int length) {
  Unread& unread = unread_[sequence];
  unread.tokens.resize(std::clamp(length - unread.start, 0, static_cast<int>(unread.tokens.size())));
}

void DraftRunner::catch_up(int sequence) {
  const Unread unread = std::exchange(unread_[sequence], {});
  for (int done = 0, rows = 0; done < std::ssize(unread.tokens); done += rows) {
    rows = std::min(static_cast<int>(unread.tokens.size()) - done, limits_.kv.generated_rows);
    StepInput input;
    input.batch.add(SpanKind::reply, sequence, unread.start + done, std::span(unread.tokens).subspan(done, rows));
    run(input);
  }
}

// All caches open the span, so that their chunks keep the same ids.
void DraftRunner::run(const StepInput& input) {
  load();
  kv_.open(input.batch.spans());
  stage_.forward(input, nullptr);
}

void DraftRunner::unload() {
  if (std::exchange(loaded_, false)) stage_.free_weights();
}

void DraftRunner::load() {
  if (!loaded_) stage_.load_weights({});
  loaded_ = true;
}

}  // namespace tidepool

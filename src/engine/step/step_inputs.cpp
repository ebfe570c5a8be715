#include "engine/step/step_inputs.h"

#include <algorithm>

#include "engine/cache/moved_text.h"

namespace tidepool {

void StepInputs::prepare_prefill(Job& job, int rows) { choose_recomputed(runner_, cache_, plan_.reuse, job, rows); }

std::vector<SequenceInput> StepInputs::prefill(Job& job, int rows) {
  const SequenceInput whole{.sequence = job.sequence, .tokens = std::span(job.tokens).subspan(job.computed, rows)};
  std::vector<SequenceInput> spans =
      may_move_text(runner_, job) ? reuse_moved_text(runner_, cache_, plan_.reuse, job, rows) : std::vector{whole};
  int moved = 0;
  int position = job.computed;
  const bool sparse = plan_.limits.kv.prefill.is_sparse(job.computed, job.sparse_end);
  for (SequenceInput& span : spans) {
    span.sparse = sparse;
    span.pinned_tokens = job.pinned_tokens;
    moved += span.skipped;
    if (moved == 0 && job.exactness.tokens == position) job.exactness.tokens += static_cast<int>(span.tokens.size());
    position += span.skipped + static_cast<int>(span.tokens.size());
  }
  job.exactness.moved |= moved > 0;
  // A job that was preempted may move the same tokens again.
  Reply& reply = job.reply;
  reply.moved_tokens = std::min(reply.moved_tokens + moved, job.prompt_tokens - 1);
  if (job.generated == 0) {
    reply.cached_tokens = std::min(reply.cached_tokens + moved, job.prompt_tokens - 1);
    reply.prefill_tokens += rows - moved;
    reply.sparse_tokens += sparse ? rows : 0;
  }
  return spans;
}

SequenceInput StepInputs::decode(Job& job, const Draft& draft) {
  job.count_decode_row(job.computed);
  if (draft.candidates() > 0) {
    return {.sequence = job.sequence,
            .kind = SpanKind::draft,
            .tokens = draft.tokens,
            .parents = draft.parents,
            .pinned_tokens = job.pinned_tokens};
  }
  return {.sequence = job.sequence,
          .kind = SpanKind::reply,
          .tokens = std::span(job.tokens).subspan(job.computed, 1),
          .pinned_tokens = job.pinned_tokens};
}

}  // namespace tidepool

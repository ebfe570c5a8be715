#pragma once

#include <cstdint>
#include <span>

#include "base/arithmetic.h"
#include "base/token.h"

namespace tidepool {

inline constexpr int kMaxDraftRows = 64;
inline constexpr int kMaxDraftDepth = 32;    // ancestors of one row
inline constexpr int kQueryBlockRows = 128;  // of a sparse prompt, which share one choice of chunks

enum class SpanKind : uint8_t {
  prompt,  // a chain that attends to everything before it
  reply,   // a chain whose rows each attend to the pages that they choose
  draft,   // a tree of such rows, parents first; it leaves recurrent state as it was
};

// The rows that one sequence adds in a step. Row first_row + i stores its key and value at index start + i.
struct Span {
  int32_t sequence;
  int32_t first_row;
  int32_t rows;
  int32_t start;  // tokens that the sequence held before the step
  SpanKind kind;
  bool sparse = false;        // a prompt that attends only to the chunks chosen for it
  int32_t pinned_tokens = 0;  // at the start of the sequence; every row attends to them
};

struct Row {
  Token token;
  int32_t position;  // span.start plus its number of ancestors in the span
  int32_t parent;    // a row of the batch, or -1 if it follows the stored tokens
  int32_t span;
  uint64_t hidden;  // bit i: the span's row i comes before this one and is no ancestor of it
};

// The rows of a draft that its sequence keeps: one branch, from its first row on.
struct AcceptedPath {
  Span span;
  uint64_t rows;  // bit i: the span's row i

  constexpr bool in_place() const { return (rows & (rows + 1)) == 0; }  // as a chain would have stored them
};

// All of one sequence's prompt rows in a step. Their positions ascend from `start` to `end` - 1, perhaps with gaps.
struct PromptRun {
  int32_t sequence;
  int32_t first_row;
  int32_t rows;
  int32_t start;
  int32_t end;
  int32_t pinned_tokens;
  int32_t first_block;  // its query blocks, among those of the batch; none unless it is sparse
  int32_t blocks;
};

// One ragged step. Reply and draft spans, the generated ones, come first. Ops read those from device memory alone, so
// that a step without prompt spans can be replayed at other positions. A sequence has one span; or, without recurrent
// layers, a run of ascending, disjoint prompt spans, which may overwrite stored tokens and see each other's rows.
struct Batch {
  const Row* rows = nullptr;    // [row_count], on the device
  const Span* spans = nullptr;  // [generated_spans + prompts.size()], on the device
  int row_count = 0;
  int generated_rows = 0;
  int generated_spans = 0;
  std::span<const Span> prompts;  // the host's copy of the prompt spans
  int draft_rows = 0;             // among the generated ones
  int draft_spans = 0;

  template <typename Visit>
  void for_each_prompt_run(const Visit& visit) const {
    int first_block = 0;
    for (size_t first = 0, last = 0; first < prompts.size(); first = ++last) {
      while (last + 1 < prompts.size() && prompts[last + 1].sequence == prompts[first].sequence) ++last;
      const Span& a = prompts[first];
      const Span& z = prompts[last];
      const int count = z.first_row + z.rows - a.first_row;
      const int blocks = a.sparse ? ceil_div(count, kQueryBlockRows) : 0;
      visit(PromptRun{a.sequence, a.first_row, count, a.start, z.start + z.rows, a.pinned_tokens, first_block, blocks});
      first_block += blocks;
    }
  }
};

}  // namespace tidepool

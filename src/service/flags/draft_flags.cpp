#include "service/flags/config_flags.h"
#include "service/flags/flags.h"

namespace tidepool::service {

void add_draft_flags(FlagTable& table, DraftSettings& draft) {
  Flags flags(table, "Speculation (it never changes a reply)");
  flags.text("--draft", draft.source,
             "auto (the default), off, a DFlash drafter or a small model; or lookup, mtp, or under --kvflash-policy "
             "exact, head");
  flags.number("--draft-max", draft.chain_tokens, Range{1, kMaxDraftDepth - 1},
               "The most tokens of a chain (default 31, or 15 with a model)");
  flags.toggle("--ddtree", draft.tree, "Verify a tree of a DFlash drafter's candidates");
  flags.number("--ddtree-budget", draft.tree_tokens, Range{1, kMaxDraftRows - 1},
               "The most tokens of that tree (default 22)");
  flags.toggle("--draft-fixed", draft.fixed_width, "Always draft the most, whatever it gains");
  flags.choice("--draft-residency", draft.residency, kResidencyNames,
               "Whether the drafter stays loaded between requests");
  flags.tokens("--draft-swa", draft.repairs.window, 0,
               "A sliding window for all but the last layer of a DFlash drafter");
  flags.number("--draft-rope-base", draft.repairs.rope_base, Range{1.0, 1e12},
               "Its RoPE base, where the file has it wrong");
}

}  // namespace tidepool::service

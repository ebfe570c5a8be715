#include "plan/draft_plan.h"

#include <algorithm>
#include <filesystem>

#include "base/error.h"
#include "base/printable.h"
#include "text/tokenizer.h"

namespace tidepool {
namespace {

constexpr int kUsualTreeTokens = 22;
constexpr int kUsualChainTokens = 15;

void expect_same_tokens(const Checkpoint& drafter, const Checkpoint& target) {
  const Tokenizer own(drafter);
  const Tokenizer targets(target);
  // Sizes of one family differ by a few tokens at the end.
  constexpr int kMostAddedTokens = 256;
  const int shared = std::min(own.size(), targets.size());
  Token token = 0;
  while (token < shared && own.piece(token) == targets.piece(token)) ++token;
  if (token >= std::min(shared, kMostAddedTokens) && token + kMostAddedTokens >= std::max(own.size(), targets.size()))
    return;
  fail(
      "the drafter {} has another vocabulary than {}: {} tokens against {}, which differ from token {} on; choose a "
      "drafter of the same family",
      printable_path(drafter.path()), printable_path(target.path()), own.size(), targets.size(), token);
}

int draft_width(const Model& model, const DraftSettings& settings) {
  if (settings.makes_trees()) return settings.tree_tokens.value_or(kUsualTreeTokens);
  const BlockFilling* block = model.drafter ? model.drafter->block_filling() : nullptr;
  const bool looks_up = !model.drafter && settings.source != DraftSettings::kSelf;
  const int chain = settings.chain_tokens.value_or(looks_up ? kMaxDraftDepth - 1 : kUsualChainTokens);
  return block != nullptr ? std::min(chain, block->rows - 1) : chain;
}

}  // namespace

Model read_model_and_drafter(const Checkpoint& checkpoint, const Settings& settings, const Progress& progress) {
  Model model = read_model(checkpoint, settings.format);
  const DraftSettings& draft = settings.draft;
  if (draft.source == DraftSettings::kSelf) {
    if (settings.policy != Policy::exact) fail("--draft head drafts for full attention; add --kvflash-policy exact");
  } else if (draft.source == DraftSettings::kPredictionHead) {
    model.drafter = std::make_unique<Model>(read_prediction_head(model, settings.format));
  } else if (draft.is_named() && draft.source != DraftSettings::kLookup) {
    if (draft.source.find('/') == std::string::npos && !std::filesystem::exists(draft.source))
      fail("there is no drafter '{}'; give --draft a file, a folder, a hub name, auto, off, lookup, mtp or head",
           printable(draft.source));
    const Checkpoint own = Checkpoint::open(draft.source, progress);
    model.drafter = std::make_unique<Model>(read_drafter(own, model, settings.format, draft.repairs));
    if (!model.drafter->feature_taps) expect_same_tokens(own, checkpoint);
  }
  const bool fills_blocks = model.drafter && model.drafter->block_filling() != nullptr;
  if (draft.makes_trees() && !fills_blocks) fail("--ddtree needs a DFlash drafter; name one with --draft");
  return model;
}

DraftPlan plan_drafting(const Model& model, const DraftSettings& settings) {
  using Source = DraftPlan::Source;
  if (settings.source == DraftSettings::kOff) return {};
  return {.source = settings.source == DraftSettings::kSelf ? Source::self
                    : model.drafter                         ? Source::model
                                                            : Source::lookup,
          .name = settings.is_named() ? settings.source : std::string(DraftSettings::kLookup),
          .width = draft_width(model, settings),
          .trees = settings.makes_trees(),
          .fixed_width = settings.fixed_width,
          .unloads_when_idle = settings.residency == Residency::request_scoped};
}

}  // namespace tidepool

#include "kv/recall/ranker.h"

#include "kv/recall/index_ranker.h"
#include "kv/recall/score_rankers.h"

namespace tidepool {

std::unique_ptr<Ranker> Ranker::create(std::span<const AttentionShape> layers, const KvConfig& config) {
  switch (config.ranking) {
    case Ranking::index:
      return std::make_unique<IndexRanker>(layers, config);
    case Ranking::summaries:
      return std::make_unique<SummaryRanker>(layers, config);
    case Ranking::caller:
      return std::make_unique<GivenScores>(config);
    case Ranking::none:
      break;
  }
  return std::make_unique<Ranker>();
}

}  // namespace tidepool

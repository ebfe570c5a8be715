#include "engine/scorer/scorer.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kv/prefix/prefix_tree.h"

namespace tidepool {
namespace {

Runner load(const ScorerPlan& plan, Device& device, int threads, const Progress& progress) {
  Model model = read_model(Checkpoint::open(plan.model), {});
  model.layers.resize(plan.depth);
  const std::array placements = {Runner::Placement{&device, plan.depth}};
  return {std::move(model), placements, plan.limits, progress, threads};
}

}  // namespace

Scorer::Scorer(const ScorerPlan& plan, const DeviceOptions& device, const Progress& progress)
    : plan_(plan), device_(open_device(device)), runner_(load(plan, *device_, device.threads, progress)) {}

std::vector<std::vector<float>> Scorer::weigh(const Digest& owner, std::span<const Token> part,
                                              std::span<const std::vector<Token>> questions,
                                              const std::function<void(int)>& on_step) {
  // By the system's clock, since GCC 12's thread sanitizer does not see a lock that is timed by the steady one.
  std::unique_lock lock(mutex_, std::defer_lock);
  while (!lock.try_lock_until(std::chrono::system_clock::now() + std::chrono::milliseconds(50))) on_step(0);
  const int sequence = plan_.policy_sequences;
  if (const Digest name = chunk_name(owner, part); name != part_name_) {
    part_name_ = {};
    read_part(part, on_step);
    after_part_ = runner_.snapshot(sequence);
    part_name_ = name;
  }
  std::vector<std::vector<float>> shares;
  for (const std::span<const Token> question : questions) {
    runner_.rewind(sequence, after_part_);
    std::vector<float>& own = shares.emplace_back(part.size());
    for (size_t done = 0; done < question.size(); done += kMaxWeighingRows) {
      const auto rows = question.subspan(done, std::min<size_t>(kMaxWeighingRows, question.size() - done));
      const std::vector<float> weights = runner_.read_and_weigh(sequence, rows, plan_.weighed_layers);
      for (size_t i = 0; i < own.size(); ++i) own[i] += weights[i] / static_cast<float>(question.size());
    }
  }
  return shares;
}

void Scorer::read_part(std::span<const Token> part, const std::function<void(int)>& on_step) {
  const int sequence = plan_.policy_sequences;
  const KvConfig& kv = plan_.limits.kv;
  runner_.rewind(sequence, {});
  for (int done = 0; done < std::ssize(part); done = runner_.length(sequence)) {
    on_step(done);
    const SequenceInput step{.sequence = sequence,
                             .tokens = part.subspan(done, std::min<size_t>(kv.step_rows, part.size() - done)),
                             .sparse = done >= kv.prefill.exact_tokens};
    runner_.forward({&step, 1});
  }
}

}  // namespace tidepool

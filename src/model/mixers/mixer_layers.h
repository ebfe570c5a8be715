#pragma once

#include <map>
#include <optional>

#include "model/block_ops.h"
#include "model/footprint.h"
#include "model/sequence_state.h"
#include "model/step.h"

namespace tidepool {

// All layers of a stage that have one kind of mixer, with what they keep for each sequence. Making one takes no memory,
// so the planner makes them too. A new kind joins `Mixer` and `Mixers`.
class MixerLayers {
 public:
  virtual ~MixerLayers() = default;

  virtual void size_activations(Activations::Sizes& sizes) const = 0;
  // Adds what allocate() takes, and the shapes of the ops.
  virtual void plan(Footprint& footprint) const = 0;
  virtual void allocate(Device& device, SequenceState& state) = 0;

  // Comes before a step's ops. Returns a number that tells apart the sets of ops which forward() may enqueue for equal
  // batches, or nothing if this step's cannot be replayed.
  virtual std::optional<int> begin_step(const Step& /*step*/) { return 0; }
  // From the residual stream to the rows that the layer's `mixer_out` reads, which it returns.
  virtual const float* forward(const BlockOps& ops, int layer, const Step& step) = 0;
  // The step's prompt and reply rows stay. Those of a draft wait for accept().
  virtual void end_step(const Step& /*step*/) {}
  // Keeps a branch of a draft of the last step.
  virtual void accept(const AcceptedPath& path) = 0;
};

// Those of one kind, by the index of their layer.
template <typename Kind>
std::map<int, const Kind*> find_mixers(const Model& model, LayerRange range) {
  std::map<int, const Kind*> found;
  for (int index = range.first; index < range.end; ++index) {
    if (const Kind* mixer = std::get_if<Kind>(&model.layers[index].mixer)) found[index] = mixer;
  }
  return found;
}

}  // namespace tidepool

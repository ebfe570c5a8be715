#pragma once

#include <map>

#include "model/mixers/mixer_layers.h"

namespace tidepool {

// Each keeps a recurrent state for a sequence. A draft leaves that as it was and writes a journal, from which accept()
// takes the state along one branch.
class DeltaLayers final : public MixerLayers {
 public:
  DeltaLayers(const Model& model, LayerRange range, const StepLimits& limits)
      : limits_(limits), mixers_(find_mixers<DeltaMixer>(model, range)) {}

  void size_activations(Activations::Sizes& sizes) const override;
  void plan(Footprint& footprint) const override;
  void allocate(Device& device, SequenceState& state) override;

  const float* forward(const BlockOps& ops, int layer, const Step& step) override;
  void accept(const AcceptedPath& path) override;

 private:
  struct Journals {
    Journals(Arena& arena, const DeltaLayers& owner);

    std::map<int, float*> of_layer;  // [generated_rows][journal_floats]; null if no draft is ever accepted
  };

  StepLimits limits_;
  std::map<int, const DeltaMixer*> mixers_;

  Device* device_ = nullptr;
  std::map<int, float*> states_;  // [sequences][state_floats]
  std::optional<DeviceArrays<Journals>> journals_;
};

}  // namespace tidepool

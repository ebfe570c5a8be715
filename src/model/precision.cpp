#include "model/precision.h"

namespace tidepool {

Precision usual_precision(const Model& model) {
  constexpr double kMostBitsPerWeight = 5.25;  // between Q4_K_M and Q5_K_S
  double bits = 0;
  double weights = 0;
  const auto add = [&](const MatrixSource& matrix) {
    for (const TensorView& part : matrix.parts) {
      bits += 8.0 * static_cast<double>(part.bytes());
      weights += 1.0 * part.rows * part.columns;
    }
  };
  for (const Layer& layer : model.layers) {
    for (const Linear* linear : {&layer.mixer_in, &layer.mixer_out, &layer.gate_up, &layer.down}) add(linear->source);
    if (!layer.mixture) continue;
    for (const ExpertSource& expert : layer.mixture->experts.source.each) add(expert.gate_up), add(expert.down);
  }
  return bits < kMostBitsPerWeight * weights ? Precision::int8 : Precision::f16;
}

}  // namespace tidepool

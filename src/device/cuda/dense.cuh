#pragma once

#include <memory>

#include "device/cuda/context.cuh"
#include "device/device.h"

// The dense ops, each in a file of its own.
namespace tidepool::cuda {

std::unique_ptr<Matrix> load_matrix(const Context& context, const MatrixSource& source);

void embed(const Context& context, const EmbedArgs& args);
void gather(const Context& context, const GatherArgs& args);
void matmul(const Context& context, const MatmulArgs& args);
void gated_delta(const Context& context, const DeltaArgs& args);
void sample(const Context& context, const SampleArgs& args);

double measure_read_bandwidth(const Context& context);

}  // namespace tidepool::cuda

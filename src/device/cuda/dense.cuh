#pragma once

#include "device/cuda/runtime/context.cuh"
#include "device/device.h"

// The dense ops that keep nothing between calls.
namespace tidepool::cuda {

void embed(const Context& context, const EmbedArgs& args);
void gather(const Context& context, const GatherArgs& args);

void normalize(const Context& context, const NormArgs& args);
void gate(const Context& context, const GateArgs& args);
void cap(const Context& context, const CapArgs& args);
void scale(const Context& context, const ScaleArgs& args);
void resize_rows(const Context& context, const ResizeArgs& args);

size_t delta_workspace_bytes(const OpLimits& limits);
void gated_delta(const Context& context, const DeltaArgs& args);

size_t sample_workspace_bytes(const OpLimits& limits);
void mask_logits(const Context& context, const MaskArgs& args);
void sample(const Context& context, const SampleArgs& args);
void next_row(const Context& context, const NextRowArgs& args);

double measure_read_bandwidth(const Context& context);

}  // namespace tidepool::cuda

#pragma once

#include "device/cuda/matmul/short_inputs.cuh"
#include "device/cuda/matmul/tile_product.cuh"
#include "device/cuda/runtime/context.cuh"
#include "device/cuda/runtime/half_range.cuh"
#include "device/expert_ops.h"

// What the kernels of a mixture hand to each other. A choice is one row's use of one expert; they are numbered
// row * per_row + rank, the shared expert last.
namespace tidepool::cuda {

enum Projection : uint8_t { kGate, kUp, kDown };

// An expert's three packed matrices lie one after another.
struct ExpertLayout {
  ExpertLayout() = default;
  explicit ExpertLayout(const ExpertSource& source);

  TensorType types[3];
  size_t offsets[3];
  size_t bytes;
  int width;
};

// A layer's experts but for their weights.
struct ExpertForm {
  explicit ExpertForm(const ExpertsSource& source)
      : routing(source.routing),
        per_row(routing.used + routing.all_experts() - routing.experts),
        hidden(source.hidden()),
        widest(source.widest()),
        activation(source.each.front().gate_up.activation),
        layouts{ExpertLayout(source.each.front()), ExpertLayout(source.each.back())} {}

  // Whether enough rows meet in an expert to read it once for them all.
  bool groups(int rows) const { return rows > 1 && 2 * rows * routing.used > routing.experts; }

  Routing routing;
  int per_row;
  int hidden;
  int widest;
  Activation activation;
  ExpertLayout layouts[2];  // of a routed expert, and of the shared one
};

struct Choice {
  int expert;
  float weight;
};

// On a choice's activated gates and its up projections. Few pass the usual bound, so few need raise it.
struct InnerBounds {
  static constexpr float kUsual = 32;

  float gate = kUsual;
  float up = kUsual;

  __device__ float gate_scale() const { return half_scale(gate); }
  __device__ float product_scale() const { return half_scale(gate * up); }
};

// One call's arrays in the workspace, and where the weights are.
struct ExpertWork {
  ExpertWork(Arena& arena, const ExpertForm& expert_form, int row_count, int slots);

  __device__ const ExpertLayout& layout(int expert) const {
    return form.layouts[expert < form.routing.experts ? 0 : 1];
  }
  __device__ const std::byte* matrix(int expert, int projection) const {
    const std::byte* own = expert == form.routing.experts ? shared
                           : addresses != nullptr         ? addresses[expert]
                                                          : routed + expert * form.layouts[0].bytes;
    return own + layout(expert).offsets[projection];
  }

  static constexpr int slices(int columns) { return ceil_div(columns, kSliceColumns); }
  static constexpr int entries(int columns) { return ceil_div(columns, kStageColumns) * kStageEntries; }

  ExpertForm form;
  int rows;
  const std::byte* routed = nullptr;
  const std::byte* shared = nullptr;
  Gain gain{};
  Choice* choices;

  // If each choice is multiplied alone.
  InputSlice* input_slices = nullptr;  // [rows][slices(hidden)]
  InputSlice* inner_slices = nullptr;  // [choices][slices(widest)]

  // If they are grouped by expert.
  int* counts = nullptr;                // [all experts + 1]; the last is whether any inner bound was raised
  int* lists = nullptr;                 // [all experts][rows]: their choices, in any order
  uint4* inputs = nullptr;              // [rows][entries(hidden)]
  float* input_scales = nullptr;        // [rows]
  uint4* inner = nullptr;               // [choices][entries(widest)]
  InnerBounds* inner_bounds = nullptr;  // [choices]
  int slab = 0;                         // outputs that are worked on at a time
  float* results = nullptr;             // [choices][slab]

  // If some are on the host.
  const std::byte** addresses = nullptr;  // [routed experts]: of those that were chosen
  int* miss_count = nullptr;
  int* misses = nullptr;
  std::byte* staging = nullptr;  // for the misses that find no slot
};

// Fills in the choices, the inputs and any lists.
void route_rows(const Context& context, const ExpertsArgs& args, const ExpertWork& work);
void multiply_choices(const Context& context, const ExpertWork& work, float* out);
void multiply_groups(const Context& context, const ExpertWork& work, float* out);

}  // namespace tidepool::cuda

#pragma once

#include <algorithm>
#include <cstddef>

#include "device/arena.h"

namespace tidepool {

// The rows that pass between the ops of a step. All layers of a stage share these arrays.
struct Activations {
  // In floats. Each block raises those that it uses.
  struct Sizes {
    struct AtLeast {
      size_t floats = 0;

      void raise(size_t rows, size_t width) { floats = std::max(floats, rows * width); }
    };

    AtLeast residual, projected, queries, mixed, branch, normed, token_inputs, selected;
  };

  Activations(Arena& arena, const Sizes& sizes)
      : residual(arena.take<float>(sizes.residual.floats)),
        projected(arena.take<float>(sizes.projected.floats)),
        queries(arena.take<float>(sizes.queries.floats)),
        mixed(arena.take<float>(sizes.mixed.floats)),
        branch(arena.take<float>(sizes.branch.floats)),
        normed(arena.take<float>(sizes.normed.floats)),
        token_inputs(arena.take<float>(sizes.token_inputs.floats)),
        selected(arena.take<float>(sizes.selected.floats)) {}

  float* residual;      // [rows][hidden]
  float* projected;     // [rows][what goes into a mixer, or comes out of gate_up or a router]
  float* queries;       // [rows][heads * head_size]
  float* mixed;         // [rows][what comes out of a mixer]
  float* branch;        // [rows][a block's result before its norm, a gate, or projections with narrow heads]
  float* normed;        // [rows][hidden]: what a LayerNorm gives, or the sum of experts beside a dense block
  float* token_inputs;  // [rows][layers][width]
  float* selected;      // [output rows][hidden]
};

}  // namespace tidepool

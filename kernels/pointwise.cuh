// A 1x1 convolution with f32 weights, for layers that are too small for the tensor cores.
#pragma once

#include "values.cuh"

// Adds eight channels of a cell, from `first` on, times eight columns of `weights`, whose rows are `pitch` floats
// apart.
ATCA_DEVICE void add_pointwise(const View& source, Site site, int first, const float* weights, int pitch,
                               Vector& values) {
  Vector rows[kVector], inputs;
#pragma unroll
  for (int input = 0; input < kVector; ++input) load_floats(weights + (first + input) * pitch, rows[input]);
  load(source, site, first, inputs);
#pragma unroll
  for (int input = 0; input < kVector; ++input) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] = fmaf(inputs[input], rows[input][i], values[i]);
  }
}

// The statistics that a convolution gathers for the GroupNorm that follows it.
#pragma once

#include "epilogue.cuh"

// In a convolution's epilogue a warp takes 32 rows and four vectors of channels.
// A thread has every eighth row of one vector.
constexpr int kThreadRows = 4;
static_assert(8 * kThreadRows == kMomentRows);

// The sum and the sum of squares of a vector of channels over the warp's rows.
ATCA_DEVICE Moments moments_of(const Vector (&values)[kThreadRows]) {
  // Distances from one of the values keep f32 accurate where the mean is far from zero.
  const float pivot = values[0][0];
  float sum = 0, square = 0;
#pragma unroll
  for (int i = 0; i < kThreadRows * kVector; ++i) {
    const float distance = values[i / kVector][i % kVector] - pivot;
    sum += distance;
    square = fmaf(distance, distance, square);
  }
  const double all_pivots = double(pivot) * (kThreadRows * kVector);
  Moments moments = {all_pivots + sum, pivot * (all_pivots + 2.0 * sum) + square};
#pragma unroll
  for (int distance = 4; distance < 32; distance *= 2) {
    moments.sum += warp_read_double(moments.sum, threadIdx.x % 32 ^ distance);
    moments.square += warp_read_double(moments.square, threadIdx.x % 32 ^ distance);
  }
  return moments;
}

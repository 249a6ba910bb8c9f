// Arithmetic on pairs of f16, for the kernels that are specialised on their shapes.
//
// Those kernels have the host halve a layer's weights and bias, so that its sums h are half of the true x. GELU, SiLU
// and ReLU are then all h + h tanh(h (linear + cubic h^2)), which is four instructions and a tanh for two values.
#pragma once

#include "args.cuh"
#include "device.cuh"

ATCA_DEVICE uint32_t activated(uint32_t halved, Activation activation) {
  const uint32_t slope = multiply_add_halves(multiply_halves(halved, halved), activation.cubic, activation.linear);
  return multiply_add_halves(halved, tanh_halves(multiply_halves(halved, slope)), halved);
}

// The sums of one product, rounded: a lane's two outputs in row `lane / 4`, and the same two eight rows on.
ATCA_DEVICE uint2 rounded(const float (&sums)[4]) {
  return make_uint2(pack_halves(sums[0], sums[1]), pack_halves(sums[2], sums[3]));
}

template <class T>
ATCA_DEVICE T& shared_at(int byte) {
  return *reinterpret_cast<T*>(shared_memory() + byte);
}

// Sums over a warp and over a block, in a fixed order. Every thread gets the same result.
#pragma once

#include "args.cuh"
#include "device.cuh"

// The value of the lane whose number differs from this one's in the bits of `distance`.
ATCA_DEVICE float exchange(float own, int distance) {
  return __uint_as_float(warp_read(__float_as_uint(own), threadIdx.x % 32 ^ distance));
}

// Over each run of `team` lanes, a power of two.
ATCA_DEVICE float team_sum(float own, int team) {
  for (int distance = team / 2; distance > 0; distance /= 2) own += exchange(own, distance);
  return own;
}

ATCA_DEVICE double warp_sum(double own) {
  for (int distance = 16; distance > 0; distance /= 2) own += warp_read_double(own, threadIdx.x % 32 ^ distance);
  return own;
}

// Shared memory: a double for each warp. The block has passed a barrier when it returns.
ATCA_DEVICE double block_sum(double own) {
  double* parts = reinterpret_cast<double*>(shared_memory());
  own = warp_sum(own);
  if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = own;
  __syncthreads();
  double sum = 0;
  for (int warp = 0; warp < kBlockThreads / 32; ++warp) sum += parts[warp];
  __syncthreads();
  return sum;
}

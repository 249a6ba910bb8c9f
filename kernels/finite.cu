// Looks for NaN and infinity in a prediction that stays on the device.
//
// Threads stride over the f32 values, and each block writes a verdict of its own. It is bound by memory.

#include "args.cuh"
#include "device.cuh"

ATCA_KERNEL(scan_finite, FiniteArgs, kBlockThreads) {
  constexpr uint32_t kExponent = 0x7f800000;
  bool found = false;
  constexpr int kAtOnce = 8;
  const uint32_t stride = gridDim.x * kBlockThreads;
  for (uint32_t first = blockIdx.x * kBlockThreads + threadIdx.x; first < args.count; first += kAtOnce * stride) {
    uint32_t values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) values[i] = args.values[min(first + i * stride, args.count - 1)];
#pragma unroll
    for (uint32_t value : values) found |= (value & kExponent) == kExponent;
  }
  found = __syncthreads_or(found);
  if (threadIdx.x == 0 && (found || !args.keeps)) args.verdicts[blockIdx.x] = found;
}

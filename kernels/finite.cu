// Looks for NaN and infinity in a prediction that stays on the device.
//
// Threads stride over the f32 values, and each block writes a verdict of its own. It is bound by memory.

#include "args.cuh"
#include "device.cuh"

ATCA_KERNEL(scan_finite, FiniteArgs, kBlockThreads) {
  constexpr uint32_t kExponent = 0x7f800000;
  bool found = false;
  for (uint32_t at = blockIdx.x * kBlockThreads + threadIdx.x; at < args.count; at += gridDim.x * kBlockThreads) {
    found |= (args.values[at] & kExponent) == kExponent;
  }
  found = __syncthreads_or(found);
  if (threadIdx.x == 0 && (found || !args.keeps)) args.verdicts[blockIdx.x] = found;
}

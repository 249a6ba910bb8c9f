// The arithmetic ceilings that benchmarks are set against: independent multiply-adds that touch no memory.

#include "args.cuh"
#include "device.cuh"

constexpr int kPeakChains = 8;

// A round is eight 16x8x16 products for each warp; bf16 has the same rate. The operands are not zero, since zeros draw
// less power.
ATCA_KERNEL(peak_f16, PeakArgs, kBlockThreads) {
  const uint32_t pair = pack_halves(0.37f + 0.001f * threadIdx.x, -0.61f), a[4] = {pair, pair + 1, pair + 2, pair + 3};
  float sums[kPeakChains][4] = {};
  for (int round = 0; round < args.rounds; ++round) {
#pragma unroll
    for (int epilogue = 0; epilogue < kPeakChains; ++epilogue)
      multiply_accumulate<false>(sums[epilogue], a, pair + epilogue, pair);
  }
  float total = 0;
#pragma unroll
  for (int i = 0; i < kPeakChains * 4; ++i) total += sums[i / 4][i % 4];
  args.sink[blockIdx.x * kBlockThreads + threadIdx.x] = total;
}

// A round is 64 multiply-adds for each thread.
ATCA_KERNEL(peak_f32, PeakArgs, kBlockThreads) {
  const float factor = 0.5f + 0.001f * threadIdx.x;
  float sums[kPeakChains];
#pragma unroll
  for (int epilogue = 0; epilogue < kPeakChains; ++epilogue) sums[epilogue] = epilogue;
  for (int round = 0; round < args.rounds; ++round) {
#pragma unroll
    for (int i = 0; i < 64; ++i) sums[i % kPeakChains] = fmaf(sums[i % kPeakChains], factor, 1);
  }
  float total = 0;
#pragma unroll
  for (int epilogue = 0; epilogue < kPeakChains; ++epilogue) total += sums[epilogue];
  args.sink[blockIdx.x * kBlockThreads + threadIdx.x] = total;
}

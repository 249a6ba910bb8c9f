// A sound kernel, and the mistakes that can be planted in it, to show that the stand-in catches each.

#include "../../kernels/device.cuh"

enum Mistake : int {
  kNone,
  kWritesPastTheEnd,
  kReadsPastSharedMemory,
  kNoBarrier,
  kNoWait,
  kMisaligned,
  kBlocksOverlap,
  kHalfAWarp,
  kScattered,
};

struct ReverseArgs {
  const float* source;
  float* target;
  int mistake;
};

constexpr int kReverseThreads = 64;

// Reverses the order of each block's 64 groups of four floats, by way of shared memory.
ATCA_KERNEL(reverse, ReverseArgs, kReverseThreads) {
  float* staged = reinterpret_cast<float*>(shared_memory());
  const int own = 4 * (args.mistake == kScattered ? threadIdx.x % 32 * 2 + threadIdx.x / 32 : threadIdx.x);
  const int mirror = 4 * (kReverseThreads - 1) - own;
  const int first = 4 * kReverseThreads * blockIdx.x;
  if (args.mistake == kHalfAWarp && threadIdx.x % 2) warp_ballot(true);
  copy_async(staged + own, args.source + first + own, true);
  commit_copies();
  if (args.mistake != kNoWait) wait_for_copies<0>();
  if (args.mistake != kNoBarrier) __syncthreads();
  const int from = mirror + (args.mistake == kReadsPastSharedMemory ? 4 : 0) + (args.mistake == kMisaligned ? 2 : 0);
  const int to = (args.mistake == kBlocksOverlap ? 0 : first) + own + (args.mistake == kWritesPastTheEnd ? 4 : 0);
  *reinterpret_cast<float4*>(args.target + to) = *reinterpret_cast<const float4*>(staged + from);
}

// Each lane adds three quarters of a float's last place to one, on the tensor cores.
ATCA_KERNEL(nudge, ReverseArgs, kReverseThreads) {
  const uint32_t a[4] = {pack_halves(0x1p-12f, 0), pack_halves(0x1p-12f, 0), 0, 0};
  const uint32_t b = pack_halves(threadIdx.x % 4 == 0 ? 0x3p-13f : 0, 0);
  float sums[4] = {1, 1, 1, 1};
  multiply_accumulate<false>(sums, a, b, 0);
  args.target[blockIdx.x * kReverseThreads + threadIdx.x] = sums[0];
}

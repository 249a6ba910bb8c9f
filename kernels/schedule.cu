// Scheduling: spending each sample's budget on its patches, and packing the batch deepest first.
// src/adapt defines both. They are integer work on a few thousand words, and are bound by latency.

#include "args.cuh"
#include "device.cuh"

constexpr int kBuckets = 256;
static_assert(kBuckets == kBlockThreads);

// Candidate steps in winning order have increasing keys, and no two keys are equal.
ATCA_DEVICE uint64_t key_of(const AllocateArgs& args, const float* difficulty, int step, int patch) {
  const float priority = __fdiv_rn(fabsf(difficulty[patch]), args.divisors[step]);
  return uint64_t(~__float_as_uint(priority)) << 32 | uint32_t(step * args.patches + patch);
}

struct Bucket {
  uint32_t index, before, size;
};

// The bucket that holds the `rank`-th key, counting from one. Each warp finds it for itself.
ATCA_DEVICE Bucket bucket_of(const uint32_t* histogram, uint32_t rank) {
  constexpr int kEach = kBuckets / 32;
  const int lane = threadIdx.x % 32;
  uint32_t own = 0;
  for (int i = 0; i < kEach; ++i) own += histogram[lane * kEach + i];
  uint32_t through = own;
  for (int distance = 1; distance < 32; distance *= 2) {
    const uint32_t earlier = warp_read(through, max(lane - distance, 0));
    if (lane >= distance) through += earlier;
  }
  const int holder = __popc(warp_ballot(through < rank));
  Bucket bucket = {uint32_t(holder * kEach), warp_read(through - own, holder), 0};
  for (; bucket.before + histogram[bucket.index] < rank; ++bucket.index) bucket.before += histogram[bucket.index];
  bucket.size = histogram[bucket.index];
  return bucket;
}

// A key that exactly `rank` keys do not exceed, by a radix selection from the highest byte down.
ATCA_DEVICE uint64_t threshold_for(const AllocateArgs& args, const float* difficulty, uint32_t rank) {
  uint32_t* histogram = reinterpret_cast<uint32_t*>(shared_memory());
  uint64_t prefix = 0;
  for (int shift = 56;; shift -= 8) {
    histogram[threadIdx.x] = 0;
    __syncthreads();
    for (int index = threadIdx.x; index < args.patches * args.max_depth; index += kBlockThreads) {
      const uint64_t high = key_of(args, difficulty, index / args.patches, index % args.patches) >> shift;
      if (high >> 8 == prefix) increment_shared(histogram + (high & 255));
    }
    __syncthreads();
    const Bucket bucket = bucket_of(histogram, rank);
    __syncthreads();
    prefix = prefix << 8 | bucket.index;
    rank -= bucket.before;
    // Keys are distinct, so at the last byte the bucket holds just one.
    if (rank == bucket.size) return prefix << shift | ((uint64_t(1) << shift) - 1);
  }
}

// A block takes one sample. Shared memory: 256 words.
ATCA_KERNEL(allocate, AllocateArgs, kBlockThreads) {
  const float* difficulty = args.difficulty + blockIdx.x * args.patches;
  const uint32_t steps = min(args.control->steps, uint32_t(args.patches * args.max_depth));
  const uint64_t threshold = steps > 0 ? threshold_for(args, difficulty, steps) : 0;

  bool refused = false;
  for (int patch = threadIdx.x; patch < args.patches; patch += kBlockThreads) {
    refused |= !(difficulty[patch] >= 0 && difficulty[patch] < INFINITY);
    uint32_t depth = 0;
    for (int step = 0; step < args.max_depth; ++step) depth += key_of(args, difficulty, step, patch) <= threshold;
    args.depths[blockIdx.x * args.patches + patch] = depth;
  }
  const int any_refused = __syncthreads_or(refused);
  if (threadIdx.x == 0) args.status[blockIdx.x] = any_refused != 0;
}

// One block; each warp counts, and then places, the patches of every eighth depth. Shared memory: a word a depth.
ATCA_KERNEL(pack, PackArgs, kBlockThreads) {
  uint32_t* sizes = reinterpret_cast<uint32_t*>(shared_memory());
  const int lane = threadIdx.x % 32;
  const auto has_depth = [&](int patch, int depth) { return patch < args.patches && int(args.depths[patch]) == depth; };

  for (int depth = threadIdx.x / 32; depth <= args.max_depth; depth += kBlockThreads / 32) {
    uint32_t size = 0;
    for (int first = 0; first < args.patches; first += 32) size += __popc(warp_ballot(has_depth(first + lane, depth)));
    if (lane == 0) sizes[depth] = size;
  }
  __syncthreads();

  for (int depth = threadIdx.x / 32; depth <= args.max_depth; depth += kBlockThreads / 32) {
    uint32_t next_row = 0;
    for (int deeper = depth + 1; deeper <= args.max_depth; ++deeper) next_row += sizes[deeper];
    if (lane == 0 && depth < args.max_depth) args.counts[depth] = next_row;
    for (int first = 0; first < args.patches; first += 32) {
      const uint32_t found = warp_ballot(has_depth(first + lane, depth));
      if (found >> lane & 1) {
        const uint32_t row = next_row + __popc(found & ((1u << lane) - 1));
        args.order[row] = first + lane;
        args.rows[first + lane] = row;
      }
      next_row += __popc(found);
    }
  }
}

// Scheduling: spending each sample's budget on its patches, and packing the batch deepest first.
// src/adapt defines both. They are integer work on a few thousand words, and are bound by latency.

#include "args.cuh"
#include "device.cuh"

constexpr int kBuckets = 256;
static_assert(kBuckets == kBlockThreads);

// Candidate steps in winning order have increasing keys, and no two keys are equal.
ATCA_DEVICE uint64_t key_of(const ScheduleArgs& args, const float* difficulty, int step, int patch) {
  const float priority = __fdiv_rn(fabsf(difficulty[patch]), args.divisors[step]);
  return uint64_t(~__float_as_uint(priority)) << 32 | uint32_t(step * args.patches + patch);
}

// The sum of `own` over this lane and those before it.
ATCA_DEVICE uint32_t running_total(uint32_t own) {
  const int lane = threadIdx.x % 32;
  for (int distance = 1; distance < 32; distance *= 2) {
    const uint32_t earlier = warp_read(own, max(lane - distance, 0));
    if (lane >= distance) own += earlier;
  }
  return own;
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
  const uint32_t through = running_total(own);
  const int holder = __popc(warp_ballot(through < rank));
  Bucket bucket = {uint32_t(holder * kEach), warp_read(through - own, holder), 0};
  for (; bucket.before + histogram[bucket.index] < rank; ++bucket.index) bucket.before += histogram[bucket.index];
  bucket.size = histogram[bucket.index];
  return bucket;
}

// A key that exactly `rank` keys do not exceed, by a radix selection from the highest byte down.
ATCA_DEVICE uint64_t threshold_for(const ScheduleArgs& args, const float* difficulty, uint32_t rank) {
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

// Spends the budget of this block's sample.
ATCA_DEVICE void allocate(const ScheduleArgs& args) {
  const float* difficulty = args.difficulty + blockIdx.x * args.patches;
  const uint32_t steps = min(args.control->steps, uint32_t(args.patches * args.max_depth));
  const uint64_t threshold = steps > 0 ? threshold_for(args, difficulty, steps) : 0;

  bool refused = false;
  for (int patch = threadIdx.x; patch < args.patches; patch += kBlockThreads) {
    refused |= !(difficulty[patch] >= 0 && difficulty[patch] < INFINITY);
    uint32_t depth = 0;
    for (int step = 0; step < args.max_depth; ++step) depth += key_of(args, difficulty, step, patch) <= threshold;
    args.allocated[blockIdx.x * args.patches + patch] = depth;
  }
  const int any_refused = __syncthreads_or(refused);
  if (threadIdx.x == 0) args.status[blockIdx.x] = any_refused != 0;
}

// A counting sort of the whole batch by one block. Each warp takes a run of patches, 32 at a time.
ATCA_DEVICE void pack(const ScheduleArgs& args) {
  constexpr int kWarps = kBlockThreads / 32, kAtOnce = 8;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, patches = args.samples * args.patches;
  const int run = (patches + kBlockThreads - 1) / kBlockThreads * 32, end = min((warp + 1) * run, patches);
  // Calls `body` with each group's first patch, and a bit for each of its patches that has the depth.
  const auto for_each_group = [&](int depth, auto body) {
    for (int first = warp * run; first < end; first += 32 * kAtOnce) {
      int depths[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        depths[i] = first + 32 * i + lane < end ? int(args.depths[first + 32 * i + lane]) : -1;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) body(first + 32 * i, warp_ballot(depths[i] == depth));
    }
  };

  uint32_t* sizes = reinterpret_cast<uint32_t*>(shared_memory());  // [depth][warp]
  for (int depth = 0; depth <= args.max_depth; ++depth) {
    uint32_t size = 0;
    for_each_group(depth, [&](int, uint32_t found) { size += __popc(found); });
    if (lane == 0) sizes[depth * kWarps + warp] = size;
  }
  __syncthreads();

  uint32_t deeper = 0;
  for (int depth = args.max_depth; depth >= 0; --depth) {
    if (threadIdx.x == 0 && depth < args.max_depth) args.counts[depth] = deeper;
    uint32_t next_row = 0;
    for (int other = 0; other < kWarps; ++other) {
      if (other == warp) next_row = deeper;
      deeper += sizes[depth * kWarps + other];
    }
    for_each_group(depth, [&](int first, uint32_t found) {
      if (found >> lane & 1) {
        const uint32_t row = next_row + __popc(found & ((1u << lane) - 1));
        args.order[row] = first + lane;
        args.rows[first + lane] = row;
      }
      next_row += __popc(found);
    });
  }
}

// A block allocates for each sample, and the last to finish packs. Shared memory: 256 words, and 8 for each depth.
ATCA_KERNEL(schedule, ScheduleArgs, kBlockThreads) {
  if (args.difficulty) allocate(args);
  if (gridDim.x == 1 || is_last_block(args.finished_blocks)) pack(args);
}

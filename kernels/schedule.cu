// Scheduling: spending a budget or meeting a tolerance, and packing the batch deepest first.
// src/adapt defines both. They are integer work on a few thousand words, and are bound by latency.

#include "sums.cuh"

constexpr int kBuckets = 256;
static_assert(kBuckets == kBlockThreads);

// The patches of the samples that one block allocates.
struct Group {
  const ScheduleArgs& args;
  int patches;
  float* priorities;  // [step][patch]

  ATCA_DEVICE float error(int patch, int level) const {
    const int sample = blockIdx.x * args.pooled_samples + patch / args.patches;
    return args.difficulty[(sample * args.levels + level) * args.patches + patch % args.patches];
  }

  // Candidate steps in winning order have increasing keys, and no two keys are equal.
  ATCA_DEVICE uint64_t key(int index) const {
    return uint64_t(~__float_as_uint(priorities[index])) << 32 | uint32_t(index);
  }
};

// Returns whether the patch's difficulties can be used.
ATCA_DEVICE bool write_priorities(const Group& group, int patch) {
  const ScheduleArgs& args = group.args;
  float priority = INFINITY;
  for (int step = 0; step < args.max_depth; ++step) {
    if (args.divisors) {
      priority = __fdiv_rn(fabsf(group.error(patch, 0)), args.divisors[step]);
    } else {
      float best = 0;
      for (int level = step + 1; level < args.levels; ++level) {
        const float now = group.error(patch, step), then = group.error(patch, level);
        const float gain = __fdiv_rn((now - then) * (now + then), level - step);
        if (gain > best) best = gain;
      }
      priority = fminf(priority, best);
    }
    group.priorities[step * group.patches + patch] = priority;
  }
  bool valid = true;
  for (int level = 0; level < args.levels; ++level)
    valid &= group.error(patch, level) >= 0 && group.error(patch, level) < INFINITY;
  return valid;
}

ATCA_DEVICE uint32_t depth_within(const Group& group, int patch, uint64_t threshold) {
  uint32_t depth = 0;
  for (int step = 0; step < group.args.max_depth; ++step) depth += group.key(step * group.patches + patch) <= threshold;
  return depth;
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
ATCA_DEVICE uint64_t threshold_for(const Group& group, uint32_t rank) {
  uint32_t* histogram = reinterpret_cast<uint32_t*>(shared_memory());
  uint64_t prefix = 0;
  for (int shift = 56;; shift -= 8) {
    histogram[threadIdx.x] = 0;
    __syncthreads();
    for (int index = threadIdx.x; index < group.patches * group.args.max_depth; index += kBlockThreads) {
      const uint64_t high = group.key(index) >> shift;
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

// The key of the last step that the tolerance needs, by bisection on the bits of its priority.
ATCA_DEVICE uint64_t threshold_to_meet(const Group& group, bool& met) {
  const ScheduleArgs& args = group.args;
  const float* field = args.field + blockIdx.x * args.field_values;
  double size = 0;
  for (int i = threadIdx.x; i < args.field_values; i += kBlockThreads) size += double(field[i]) * field[i];
  const double tolerance = args.control->tolerance, allowed = block_sum(size) * (tolerance * tolerance);

  const auto key_of = [](uint32_t priority) { return uint64_t(~priority) << 32 | ~0u; };
  const auto is_met = [&](uint32_t least) {
    double sum = 0;
    for (int patch = threadIdx.x; patch < group.patches; patch += kBlockThreads) {
      const double error = group.error(patch, depth_within(group, patch, key_of(least)));
      sum += error * error;
    }
    return block_sum(sum) <= allowed;
  };
  uint32_t least = 0;
  for (int bit = 30; bit >= 0; --bit) least |= uint32_t(is_met(least | 1u << bit)) << bit;
  met = least > 0;
  return key_of(max(least, 1u));
}

ATCA_DEVICE void allocate(const ScheduleArgs& args) {
  const int patches = args.pooled_samples * args.patches;
  const Group group = {args, patches, args.priorities + blockIdx.x * patches * args.max_depth};
  bool refused = false, met = true;
  for (int patch = threadIdx.x; patch < patches; patch += kBlockThreads) refused |= !write_priorities(group, patch);
  refused = __syncthreads_or(refused);

  const uint32_t budget = args.allowances ? args.allowances[blockIdx.x] : args.control->steps;
  const uint32_t steps = min(budget, uint32_t(patches * args.max_depth));
  const uint64_t threshold = args.field ? threshold_to_meet(group, met) : steps > 0 ? threshold_for(group, steps) : 0;
  for (int patch = threadIdx.x; patch < patches; patch += kBlockThreads) {
    args.allocated[blockIdx.x * patches + patch] = depth_within(group, patch, threshold);
  }
  for (int sample = threadIdx.x; sample < args.pooled_samples; sample += kBlockThreads) {
    args.status[blockIdx.x * args.pooled_samples + sample] = refused ? kRefused : met ? kAllocated : kOutOfReach;
  }
  __syncthreads();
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

// A block allocates for each sample, or for a pooled batch, and the last to finish packs.
// Shared memory: 256 words, or 8 for each depth if that is more.
ATCA_KERNEL(schedule, ScheduleArgs, kBlockThreads) {
  if (args.difficulty) allocate(args);
  if (gridDim.x == 1 || is_last_block(args.finished_blocks)) pack(args);
}

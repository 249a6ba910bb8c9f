// The search for the last step that a budget or a tolerance pays for. src/adapt/allocate.rs defines the result.
//
// Every candidate step has a key, and the search finds the greatest key that wins. It goes in rounds. In each, the
// blocks of a group gather evidence from their own patches, and the sum of that evidence fixes more bits.
#pragma once

#include "sums.cuh"

constexpr int kBuckets = 256;
static_assert(kBuckets == kBlockThreads);

// The samples that share a budget, and the slice of their patches that one block takes.
struct Group {
  const ScheduleArgs& args;
  int index;
  int patches;
  int first, end;
  float* priorities;  // [step][patch]

  ATCA_DEVICE Group(const ScheduleArgs& args, int block) : args(args) {
    index = block / args.slices;
    patches = args.pooled_samples * args.patches;
    const int length = (patches + args.slices - 1) / args.slices;
    first = min(block % args.slices * length, patches);
    end = min(first + length, patches);
    priorities = args.priorities + index * patches * args.max_depth;
  }

  ATCA_DEVICE float error(int patch, int level) const {
    const int sample = index * args.pooled_samples + patch / args.patches;
    return args.difficulty[(sample * args.levels + level) * args.patches + patch % args.patches];
  }

  // Candidate steps in winning order have increasing keys, and no two keys are equal.
  ATCA_DEVICE uint64_t key(int step, int patch) const {
    const int candidate = step * patches + patch;
    return uint64_t(~__float_as_uint(priorities[candidate])) << 32 | uint32_t(candidate) << args.candidate_shift;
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
        const float gain = __fdiv_rn((now - then) * (now + then), args.costs[level] - args.costs[step]);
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
  for (int step = 0; step < group.args.max_depth; ++step) depth += group.key(step, patch) <= threshold;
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

// Writes the priorities of a block's patches, and returns whether any difficulty was refused. It ends in a barrier.
ATCA_DEVICE bool prioritise(const Group& group) {
  bool refused = false;
  for (int patch = group.first + threadIdx.x; patch < group.end; patch += kBlockThreads) {
    refused |= !write_priorities(group, patch);
  }
  return __syncthreads_or(refused);
}

// A block's share of the squared norm of the field that a tolerance is relative to.
ATCA_DEVICE double field_squares(const Group& group) {
  const ScheduleArgs& args = group.args;
  if (!args.field) return 0;
  const float* field = args.field + group.index * args.field_values;
  double sum = 0;
  const int first = blockIdx.x % args.slices * kBlockThreads + threadIdx.x;
  for (int i = first; i < args.field_values; i += args.slices * kBlockThreads) sum += double(field[i]) * field[i];
  return block_sum(sum);
}

ATCA_DEVICE uint64_t last_key_of(uint32_t priority) { return uint64_t(~priority) << 32 | ~0u; }

ATCA_DEVICE Search first_search(const Group& group, bool refused, double squares) {
  const ScheduleArgs& args = group.args;
  if (args.by_threshold) return {last_key_of(__float_as_uint(args.control->threshold)), 0, 0, 0, refused, true};
  const double tolerance = args.control->tolerance;
  const uint32_t budget = args.allowances ? args.allowances[group.index] : args.control->steps;
  const uint32_t steps = min(budget, uint32_t(group.patches * args.max_depth));
  return {0, squares * (tolerance * tolerance), steps, 0, refused, !args.field && steps == 0};
}

ATCA_DEVICE uint32_t* shared_histogram() { return reinterpret_cast<uint32_t*>(shared_memory()); }

// A budget's round is one byte of a radix selection. Its evidence is a histogram of that byte, over the keys that have
// the bytes found so far. This leaves a block's histogram in shared memory, and ends in a barrier.
ATCA_DEVICE void count_keys(const Group& group, const Search& search, int round) {
  shared_histogram()[threadIdx.x] = 0;
  __syncthreads();
  // A thread loads several keys before it waits for any.
  constexpr int kAtOnce = 4;
  const int length = group.end - group.first;
  const int keys = length * group.args.max_depth;
  for (int first = threadIdx.x; first < keys; first += kAtOnce * kBlockThreads) {
    uint64_t highs[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int index = min(first + i * kBlockThreads, keys - 1);
      highs[i] = group.key(index / length, group.first + index % length) >> (56 - 8 * round);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const bool counts = first + i * kBlockThreads < keys && highs[i] >> 8 == search.threshold;
      if (counts) increment_shared(shared_histogram() + (highs[i] & 255));
    }
  }
  __syncthreads();
}

// Reads the group's histogram from shared memory, and ends in a barrier.
ATCA_DEVICE void choose_byte(Search& search, int round) {
  const Bucket bucket = bucket_of(shared_histogram(), search.rank);
  __syncthreads();
  search.threshold = search.threshold << 8 | bucket.index;
  search.rank -= bucket.before;
  // Keys are distinct, so at the last byte the bucket holds just one.
  search.is_done = search.rank == bucket.size;
  if (search.is_done) search.threshold = ((search.threshold + 1) << (56 - 8 * round)) - 1;
}

ATCA_DEVICE uint32_t trial_priority(const Search& search, int round) {
  return search.least_priority | 1u << (kToleranceRounds - 1 - round);
}

// A tolerance's round is one bit of a bisection on the least priority that is paid for. Its evidence is the squared
// error that would remain with that bit set. This returns a block's share of it.
ATCA_DEVICE double remaining_squares(const Group& group, const Search& search, int round) {
  const uint64_t threshold = last_key_of(trial_priority(search, round));
  double sum = 0;
  for (int patch = group.first + threadIdx.x; patch < group.end; patch += kBlockThreads) {
    const double error = group.error(patch, depth_within(group, patch, threshold));
    sum += error * error;
  }
  return block_sum(sum);
}

ATCA_DEVICE void choose_bit(Search& search, int round, double squares) {
  if (squares <= search.allowed_squares) search.least_priority = trial_priority(search, round);
  search.threshold = last_key_of(max(search.least_priority, 1u));
  search.is_done = round == kToleranceRounds - 1;
}

// Writes the depths of a block's patches, and its samples' status.
ATCA_DEVICE void assign_depths(const Group& group, const Search& search) {
  const ScheduleArgs& args = group.args;
  for (int patch = group.first + threadIdx.x; patch < group.end; patch += kBlockThreads) {
    args.allocated[group.index * group.patches + patch] = depth_within(group, patch, search.threshold);
  }
  if (blockIdx.x % args.slices > 0) return;
  const bool is_met = !args.field || search.least_priority > 0;
  for (int sample = threadIdx.x; sample < args.pooled_samples; sample += kBlockThreads) {
    args.status[group.index * args.pooled_samples + sample] = search.is_refused ? kRefused
                                                              : is_met          ? kAllocated
                                                                                : kOutOfReach;
  }
}

// Scheduling in one launch, for a batch of up to 16,384 patches: a budget or a threshold, and then the packing.
// It gives the same depths and the same order as the passes of schedule.cu.
//
// The blocks share out the work on single patches, which is their priorities, or their depths in a stage's own
// schedule. The last block to finish then searches and packs alone, so the latency of its barriers and loads bounds the
// speed. Where samples have a budget each, a block searches for each one before that.

#include "allocation.cuh"
#include "enlisting.cuh"

namespace at_once {

constexpr int kThreads = kScheduleThreads;
constexpr int kBins = 2 * kThreads;
constexpr int kEach = kMaxPatchesAtOnce / kThreads;  // the most patches of a thread

// The ranks of some keys narrow down to a range of keys.
struct Cut {
  uint32_t least;
  uint32_t rank;  // of the key that is sought, among those in the range, from one
  uint32_t keys;  // in the range
};

struct Shared {
  uint32_t bins[kBins + 1];  // the last takes the keys that are out of range
  uint32_t warp_sums[kThreads / 32];
  Cut cut;
};
static_assert(sizeof(Shared) <= kScheduleBytes);

ATCA_DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

// The sum of `own` over the threads before this one. A barrier must come between two calls.
ATCA_DEVICE uint32_t sum_before(uint32_t own) {
  const int lane = threadIdx.x % 32;
  const uint32_t through = running_total(own);
  if (lane == 31) shared().warp_sums[threadIdx.x / 32] = through;
  __syncthreads();
  const uint32_t of_warp = shared().warp_sums[lane];
  return through - own + warp_read(running_total(of_warp) - of_warp, threadIdx.x / 32);
}

constexpr uint32_t kNoKey = ~0u;

// Candidates in winning order have keys that do not fall. This loads those of `kCount` candidates, a block's width
// apart, of which only the `remaining` ones from the first exist.
template <int kCount>
ATCA_DEVICE void load_keys(const float* priorities, int remaining, uint32_t (&keys)[kCount]) {
  constexpr uint32_t kMagnitude = 0x7fffffff;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    float priority[1] = {__uint_as_float(kMagnitude - kNoKey)};
    load_if(i * kThreads < remaining, priority, priorities + i * kThreads);
    keys[i] = kMagnitude - __float_as_uint(priority[0]);
  }
}

// A radix selection among keys of under `first_shift` + 11 bits, ten bits to a round. It returns the last key of a
// range that ends at the key of the given rank, or at the last one that is equal to it. `rekey` may change a
// candidate's key.
template <class Rekey>
ATCA_DEVICE uint32_t select(const float* priorities, int count, int first_shift, Cut& cut, Rekey rekey) {
#pragma unroll 1
  for (int shift = first_shift;; shift -= 10) {
    shared().bins[threadIdx.x] = shared().bins[kThreads + threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += kEach * kThreads) {
      uint32_t keys[kEach];
      load_keys(priorities + first, count - first, keys);
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const uint32_t bin = (rekey(keys[i], first + i * kThreads) - cut.least) >> shift;
        increment_shared(shared().bins + min(bin, uint32_t(kBins)));
      }
    }
    __syncthreads();
    const uint32_t lower = shared().bins[2 * threadIdx.x];
    const uint32_t upper = shared().bins[2 * threadIdx.x + 1];
    const uint32_t before = sum_before(lower + upper);
    if (before < cut.rank && cut.rank <= before + lower + upper) {
      const bool is_upper = cut.rank > before + lower;
      shared().cut.least = cut.least + ((2 * threadIdx.x + is_upper) << shift);
      shared().cut.rank = cut.rank - before - (is_upper ? lower : 0);
      shared().cut.keys = is_upper ? upper : lower;
    }
    __syncthreads();
    cut = shared().cut;
    if (shift == 0 || cut.rank == cut.keys) return cut.least + (1u << shift) - 1;
  }
}

// Gives the first `steps` candidates of a group their steps. Among equal priorities, the earlier candidate wins.
ATCA_DEVICE void spend_budget(const Group& group, uint32_t steps) {
  const ScheduleArgs& args = group.args;
  const int count = group.patches * args.max_depth;
  Cut cut = {0, steps, 0};
  const uint32_t last_key = select(group.priorities, count, 20, cut, [](uint32_t key, int) { return key; });
  int last_candidate = count;
  if (cut.rank < cut.keys) {
    cut.least = 0;
    const auto among_equals = [&](uint32_t key, int candidate) { return key == last_key ? candidate : kNoKey; };
    last_candidate = select(group.priorities, count, 10, cut, among_equals);
  }
  uint32_t depths[kEach] = {};
#pragma unroll 1
  for (int step = 0; step < args.max_depth; ++step) {
    const int first = step * group.patches + threadIdx.x;
    uint32_t keys[kEach];
    load_keys(group.priorities + first, group.patches - threadIdx.x, keys);
#pragma unroll
    for (int i = 0; i < kEach; ++i) depths[i] += keys[i] < last_key + (i * kThreads <= last_candidate - first);
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int patch = threadIdx.x + i * kThreads;
    if (patch < group.patches) args.allocated[group.index * group.patches + patch] = depths[i];
  }
}

// A counting sort, deepest first. Each warp takes a run of patches, 32 at a time, and its lane d counts those of depth
// d.
ATCA_DEVICE void pack(const ScheduleArgs& args) {
  constexpr uint32_t kNoPatch = kMaxDepthAtOnce + 1;
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  const int patches = args.samples * args.patches;
  const int rounds = divide_up(patches, kThreads);
  const int first = warp * rounds * 32 + lane;
  uint32_t depths[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    depths[i] = i < rounds && first + 32 * i < patches ? args.depths[first + 32 * i] : kNoPatch;
  uint32_t holders[kEach] = {};  // of this lane's depth
  uint32_t size = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (i >= rounds) break;
    holders[i] = ~0u;
#pragma unroll
    for (uint32_t bit = 1; bit <= kNoPatch; bit *= 2)
      holders[i] &= warp_ballot(depths[i] & bit) ^ (lane & bit ? 0 : ~0u);
    size += __popc(holders[i]);
  }

  uint32_t* const sizes = shared().bins;  // [depth, from the deepest][warp]
  const int own_entry = (args.max_depth - lane) * 32 + warp;
  if (lane <= args.max_depth) sizes[own_entry] = size;
  __syncthreads();
  const uint32_t start = sum_before(warp <= args.max_depth ? sizes[threadIdx.x] : 0);
  sizes[threadIdx.x] = start;
  if (lane == 0 && warp > 0 && warp <= args.max_depth) {
    args.counts[args.max_depth - warp] = min(start, args.slots);
    if (warp == args.max_depth && args.demand) *args.demand = start;
  }
  __syncthreads();

  uint32_t next_slot = lane <= args.max_depth ? sizes[own_entry] : 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (i >= rounds) break;
    const uint32_t earlier = warp_read(holders[i], depths[i]) & ((1u << lane) - 1);
    const uint32_t slot = warp_read(next_slot, depths[i]) + __popc(earlier);
    next_slot += __popc(holders[i]);
    if (depths[i] == kNoPatch) continue;
    args.order[slot] = first + 32 * i;
    args.rows[first + 32 * i] = slot;
  }
}

// A threshold needs no search, so its depths are found here too.
ATCA_DEVICE void prioritise_slice(const Group& group, const Search& search) {
  const ScheduleArgs& args = group.args;
  bool refused = false;
  for (int patch = group.first + threadIdx.x; patch < group.end; patch += kThreads) {
    refused |= !write_priorities(group, patch);
    if (search.is_done)
      args.allocated[group.index * group.patches + patch] = depth_within(group, patch, search.threshold);
  }
  refused = __syncthreads_or(refused);
  if (threadIdx.x == 0) args.refusals[blockIdx.x] = refused;
}

ATCA_DEVICE void write_status(const ScheduleArgs& args) {
  for (int sample = threadIdx.x; sample < args.samples; sample += kThreads) {
    const uint32_t* refusals = args.refusals + sample / args.pooled_samples * args.slices;
    uint32_t refused = 0;
#pragma unroll 16
    for (int slice = 0; slice < args.slices; ++slice) refused |= refusals[slice];
    args.status[sample] = refused ? kRefused : kAllocated;
  }
}

}  // namespace at_once

// A budget's group may have several slices only if it is the whole batch.
ATCA_KERNEL_WITH_ROOM(schedule, ScheduleAtOnceArgs, kScheduleThreads, 1) {
  using namespace at_once;
  const ScheduleArgs& own = args.schedule;
  const Group group(own, blockIdx.x);
  const Search search = own.difficulty ? first_search(group, false, 0) : Search{0, 0, 0, 0, false, true};
  if (own.difficulty) prioritise_slice(group, search);
  // The blocks take turns warp by warp, so that a few patches still occupy many multiprocessors.
  const int first = (threadIdx.x / 32 * gridDim.x + blockIdx.x) * 32 + threadIdx.x % 32;
  for (int patch = first; patch < args.enlist.patches; patch += gridDim.x * kThreads) {
    args.enlist.own[patch] = enlisted_depth(args.enlist, patch);
  }
  if (own.slices > 1 && !is_last_block(own.finished_blocks)) return;
  if (!search.is_done) spend_budget(group, search.rank);
  if (own.slices == 1 && gridDim.x > 1 && !is_last_block(own.finished_blocks)) return;
  __syncthreads();
  if (own.difficulty) write_status(own);
  if (own.slots > 0) pack(own);
}

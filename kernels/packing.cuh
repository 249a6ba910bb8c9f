// Packing a batch deepest first, as a counting sort. src/adapt/order.rs defines the result.
//
// Each warp takes a run of patches, 32 at a time. It counts its patches of each depth, the counts are summed in the
// packed order, and it then places its patches from where that sum says that they start.
#pragma once

#include "allocation.cuh"

constexpr int kBlockWarps = kBlockThreads / 32;

// One of the runs into which `warps` warps cut the batch. `sizes` is [depth][warp], with the deepest first.
struct Run {
  const ScheduleArgs& args;
  int warp, warps;
  uint32_t* sizes;

  ATCA_DEVICE uint32_t& size(int depth) const { return sizes[(args.max_depth - depth) * warps + warp]; }

  // Calls `body` with the first of each 32 patches, and a bit for each of them that has the depth.
  template <class Body>
  ATCA_DEVICE void for_each_32(int depth, Body body) const {
    constexpr int kAtOnce = 8;
    const int lane = threadIdx.x % 32;
    const int patches = args.samples * args.patches;
    const int length = (patches + 32 * warps - 1) / (32 * warps) * 32;
    const int end = min((warp + 1) * length, patches);
    for (int first = warp * length; first < end; first += 32 * kAtOnce) {
      int depths[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        depths[i] = first + 32 * i + lane < end ? int(args.depths[first + 32 * i + lane]) : -1;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) body(first + 32 * i, warp_ballot(depths[i] == depth));
    }
  }
};

ATCA_DEVICE void count_depths(const Run& run) {
  for (int depth = 0; depth <= run.args.max_depth; ++depth) {
    uint32_t size = 0;
    run.for_each_32(depth, [&](int, uint32_t found) { size += __popc(found); });
    if (threadIdx.x % 32 == 0) run.size(depth) = size;
  }
}

// One block turns every size into a start, and writes how many patches are deeper than each step.
ATCA_DEVICE void sum_sizes(const Run& run) {
  const int entries = (run.args.max_depth + 1) * run.warps;
  // Each thread takes consecutive entries, so that no load waits for a sum across the block.
  const int each = (entries + kBlockThreads - 1) / kBlockThreads;
  const int first = threadIdx.x * each;
  const int end = min(first + each, entries);
  uint32_t own = 0;
#pragma unroll 8
  for (int entry = first; entry < end; ++entry) own += run.sizes[entry];
  const uint32_t through = running_total(own);
  uint32_t* const of_warps = shared_histogram();
  if (threadIdx.x % 32 == 31) of_warps[threadIdx.x / 32] = through;
  __syncthreads();
  uint32_t start = through - own;
  for (int warp = 0; warp < int(threadIdx.x) / 32; ++warp) start += of_warps[warp];
  for (int entry = first; entry < end; ++entry) {
    const uint32_t size = run.sizes[entry];
    run.sizes[entry] = start;
    if (entry > 0 && entry % run.warps == 0) {
      const int step = run.args.max_depth - entry / run.warps;
      run.args.counts[step] = min(start, run.args.slots);
      if (step == 0 && run.args.demand) *run.args.demand = start;
    }
    start += size;
  }
}

ATCA_DEVICE void place_patches(const Run& run) {
  const int lane = threadIdx.x % 32;
  for (int depth = 0; depth <= run.args.max_depth; ++depth) {
    uint32_t next_slot = run.size(depth);
    run.for_each_32(depth, [&](int first, uint32_t found) {
      if (found >> lane & 1) {
        const uint32_t slot = next_slot + __popc(found & ((1u << lane) - 1));
        run.args.order[slot] = first + lane;
        run.args.rows[first + lane] = slot;
      }
      next_slot += __popc(found);
    });
  }
}

// Scheduling: spending a budget or meeting a tolerance, and packing the batch deepest first.
//
// A few thousand patches are bound by latency, so `schedule` does it all in one launch. A larger batch is bound by one
// block's reads, so `schedule_pass` cuts each group into slices and takes a launch for each round. The last block of a
// launch sums the slices' evidence in a fixed order. Both give the same depths and the same order.
// Shared memory: 256 words, or 8 for each depth if that is more.

#include "allocation.cuh"
#include "packing.cuh"

ATCA_DEVICE void allocate_in_one_block(const ScheduleArgs& args) {
  const Group group(args, blockIdx.x);
  const bool refused = prioritise(group);
  Search search = first_search(group, refused, field_squares(group));
  for (int round = 0; !search.is_done; ++round) {
    if (args.field) {
      choose_bit(search, round, remaining_squares(group, search, round));
    } else {
      count_keys(group, search, round);
      choose_byte(search, round);
    }
  }
  assign_depths(group, search);
  __syncthreads();
}

// A block allocates for each group, and the last to finish packs.
ATCA_KERNEL(schedule, ScheduleArgs, kBlockThreads) {
  if (args.difficulty) allocate_in_one_block(args);
  if (gridDim.x > 1 && !is_last_block(args.finished_blocks)) return;
  const Run run = {args, int(threadIdx.x / 32), kBlockWarps, reinterpret_cast<uint32_t*>(shared_memory())};
  count_depths(run);
  __syncthreads();
  if (run.warp == 0) sum_sizes(run);
  __syncthreads();
  place_patches(run);
}

ATCA_DEVICE void gather_evidence(const ScheduleArgs& args) {
  const Group group(args, blockIdx.x);
  Evidence& evidence = args.evidence[blockIdx.x];
  if (args.pass == kPrioritise) {
    evidence.counts[threadIdx.x] = prioritise(group);
    const double squares = field_squares(group);
    if (threadIdx.x == 0) evidence.squares = squares;
    return;
  }
  const Search search = args.searches[group.index];
  if (search.is_done) return;
  if (args.field) {
    const double squares = remaining_squares(group, search, args.round);
    if (threadIdx.x == 0) evidence.squares = squares;
  } else {
    count_keys(group, search, args.round);
    evidence.counts[threadIdx.x] = shared_histogram()[threadIdx.x];
  }
}

// Advances the search of the group whose first slice is `first_block`.
ATCA_DEVICE void weigh_evidence(const ScheduleArgs& args, int first_block) {
  const Group group(args, first_block);
  uint32_t count = 0;
  double squares = 0;
#pragma unroll 4
  for (int block = first_block; block < first_block + args.slices; ++block) {
    count += args.evidence[block].counts[threadIdx.x];
    squares += args.evidence[block].squares;
  }
  Search search = args.pass == kPrioritise ? first_search(group, count > 0, squares) : args.searches[group.index];
  shared_histogram()[threadIdx.x] = count;
  __syncthreads();
  if (args.pass == kNarrow && !search.is_done) {
    args.field ? choose_bit(search, args.round, squares) : choose_byte(search, args.round);
  }
  if (threadIdx.x == 0) args.searches[group.index] = search;
}

ATCA_KERNEL(schedule_pass, ScheduleArgs, kBlockThreads) {
  const Run run = {args, int(blockIdx.x * kBlockWarps + threadIdx.x / 32), int(gridDim.x * kBlockWarps), args.sizes};
  switch (SchedulePass(args.pass)) {
    case kAllocate:
      return allocate_in_one_block(args);
    case kPrioritise:
    case kNarrow:
      gather_evidence(args);
      if (!is_last_block(args.finished_blocks)) return;
      for (int block = 0; block < int(gridDim.x); block += args.slices) weigh_evidence(args, block);
      return;
    case kAssign: {
      const Group group(args, blockIdx.x);
      return assign_depths(group, args.searches[group.index]);
    }
    case kCount:
      count_depths(run);
      if (is_last_block(args.finished_blocks) && threadIdx.x < 32) sum_sizes(run);
      return;
    case kPlace:
      return place_patches(run);
  }
}

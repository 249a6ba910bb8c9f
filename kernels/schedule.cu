// Scheduling: applying a budget, a threshold or a tolerance, and packing the batch deepest first.
//
// These are the passes for all that schedule_at_once.cu does not take. A large batch is bound by one block's reads, so
// `schedule_pass` cuts each group into slices and takes a launch for each round. Every block of the next launch sums
// its group's evidence, in a fixed order. Shared memory: 256 words, or 8 for each depth if that is more.

#include "allocation.cuh"
#include "enlisting.cuh"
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

ATCA_KERNEL(enlist, EnlistArgs, kBlockThreads) {
  for_each_index(args.patches, [&](int patch) { args.own[patch] = enlisted_depth(args, patch); });
}

// The launches of a search take turns with two copies of the evidence and of the searches. `args.round` counts them.
ATCA_DEVICE Evidence& evidence_of(const ScheduleArgs& args, int launch, int block) {
  return args.evidence[2 * block + launch % 2];
}

ATCA_DEVICE void publish(const ScheduleArgs& args, uint32_t count, double squares) {
  Evidence& evidence = evidence_of(args, args.round, blockIdx.x);
  evidence.counts[threadIdx.x] = count;
  if (threadIdx.x == 0) evidence.squares = squares;
}

// The group's search, once the evidence of the last launch is weighed.
ATCA_DEVICE Search search_so_far(const Group& group) {
  const ScheduleArgs& args = group.args;
  const int last = args.round - 1;
  Search search = last == 0 ? Search{} : args.searches[2 * group.index + last % 2];
  if (search.is_done) return search;
  uint32_t count = 0;
  double squares = 0;
#pragma unroll 8
  for (int slice = 0; slice < args.slices; ++slice) {
    const Evidence& evidence = evidence_of(args, last, group.index * args.slices + slice);
    count += evidence.counts[threadIdx.x];
    squares += evidence.squares;
  }
  if (last == 0) return first_search(group, count > 0, squares);
  if (args.field) {
    choose_bit(search, last - 1, squares);
  } else {
    shared_histogram()[threadIdx.x] = count;
    __syncthreads();
    choose_byte(search, last - 1);
  }
  return search;
}

ATCA_DEVICE void narrow(const Group& group) {
  const ScheduleArgs& args = group.args;
  const Search search = search_so_far(group);
  if (blockIdx.x % args.slices == 0 && threadIdx.x == 0) args.searches[2 * group.index + args.round % 2] = search;
  if (search.is_done) return;
  if (args.field) return publish(args, 0, remaining_squares(group, search, args.round - 1));
  count_keys(group, search, args.round - 1);
  publish(args, shared_histogram()[threadIdx.x], 0);
}

ATCA_KERNEL(schedule_pass, ScheduleArgs, kBlockThreads) {
  const Run run = {args, int(blockIdx.x * kBlockWarps + threadIdx.x / 32), int(gridDim.x * kBlockWarps), args.sizes};
  switch (SchedulePass(args.pass)) {
    case kAllocate:
      return allocate_in_one_block(args);
    case kPrioritise: {
      const Group group(args, blockIdx.x);
      const bool refused = prioritise(group);
      return publish(args, refused, field_squares(group));
    }
    case kNarrow:
      return narrow(Group(args, blockIdx.x));
    case kAssign: {
      const Group group(args, blockIdx.x);
      return assign_depths(group, search_so_far(group));
    }
    case kCount:
      count_depths(run);
      if (is_last_block(args.finished_blocks)) sum_sizes(run);
      return;
    case kPlace:
      return place_patches(run);
  }
}

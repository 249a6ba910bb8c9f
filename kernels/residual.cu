// An equation's stencils over a batch, and the residual-guided refiner's step. Fields are [sample][channel][cell] in
// f32.
//
// In `stencil` a thread takes one cell, and it is bound by memory. In `descend` a block takes one sample, since each
// trial of its search ends in a sum over that sample; it is bound by the latency of those trials.

#include "residual.cuh"
#include "sums.cuh"

// Whether a cell is on an active patch or, with `ring`, within the stencil's reach of one.
ATCA_DEVICE bool is_in_region(const StencilArgs& args, Cell cell, bool ring) {
  const auto active = [&](int y, int x) {
    return args.depths[patch_of(args.grid, {cell.sample, {0, y, x}})] > args.step;
  };
  const int height = args.grid.extent.sides[1], width = args.grid.extent.sides[2];
  const int y = cell.at[1], x = cell.at[2];
  if (!args.depths || active(y, x)) return true;
  if (!ring) return false;
  int left = x, right = x;
  for (int reach = args.equation == kWideBurgers ? kWideReach : 1; reach > 0; --reach) {
    left = neighbour(left, -1, width, args.periodic);
    right = neighbour(right, 1, width, args.periodic);
    if (active(y, left) || active(y, right)) return true;
  }
  // A wide stencil has one row.
  return active(neighbour(y, -1, height, args.periodic), x) || active(neighbour(y, 1, height, args.periodic), x);
}

ATCA_KERNEL(stencil, StencilArgs, kBlockThreads) {
  const int area = cells_in(args.grid.extent);
  for_each_index(args.samples * area, [&](int index) {
    const Cell cell = cell_at(args.grid.extent, index);
    if (is_in_region(args, cell, args.pass != kGradient)) {
      return Stencil(args, cell).evaluate(args.pass, [&](int at, float value) { args.target[at] = value; });
    }
    for (int channel = 0; args.pass == kGradient && channel < args.channels; ++channel) {
      args.target[(cell.sample * args.channels + channel) * area + index % area] = 0;
    }
  });
}

// The search of src/physics/descent.rs. Its target is `after` itself. Shared memory: a double for each warp.
ATCA_KERNEL(descend, StencilArgs, kBlockThreads) {
  const int area = cells_in(args.grid.extent);
  const int count = args.channels * area;
  const int first = blockIdx.x * count + threadIdx.x, end = (blockIdx.x + 1) * count;
  double slope = 0;
  for (int i = first; i < end; i += kBlockThreads) slope += args.gradient[i] * args.gradient[i];
  slope = block_sum(slope);

  // Trial 0 measures the residual before any move.
  double start = 0, length = 0;
  for (int trial = 0; trial <= kMaxTrials; ++trial) {
    double norm = 0;
    for (int index = threadIdx.x; index < area; index += kBlockThreads) {
      const Cell cell = cell_at(args.grid.extent, blockIdx.x * area + index);
      if (!is_in_region(args, cell, true)) continue;
      Stencil(args, cell, trial > 0, float(length)).evaluate(kResidual, [&](int, float value) {
        norm += value * value;
      });
    }
    norm = block_sum(norm);
    if (trial == 0) {
      start = norm, length = norm / slope;
      if (!(length < INFINITY)) return;
    } else if (norm <= start - length * slope) {
      for (int i = first; i < end; i += kBlockThreads)
        args.target[i] = args.after[i] - float(length) * args.gradient[i];
      return;
    }
    length /= 2;
  }
}

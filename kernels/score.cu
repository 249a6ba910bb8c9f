// The difficulties that need no estimator; src/adapt/score.rs defines them.
//
// Fields are [sample][channel][cell] in f32. A warp takes one patch, and its lanes take the cells in turn. It reads
// each field once, and is bound by memory.

#include "random.cuh"
#include "sums.cuh"
#include "tiles.cuh"

// The cell's sample counts channels too.
ATCA_DEVICE double squares_at(const ScoreArgs& args, Cell cell) {
  const Extent& extent = args.grid.extent;
  const auto value = [&](int axis, int shift) {
    Cell moved = cell;
    moved.at[axis] = neighbour(cell.at[axis], shift, extent.sides[axis], args.periodic[axis]);
    const int index = cell.sample * cells_in(extent) + index_in(extent.sides, moved);
    return double(args.field[index]) - (args.minus ? args.minus[index] : 0);
  };
  if (!args.roughness) return value(0, 0) * value(0, 0);
  double sum = 0;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    const double difference = value(axis, 1) - value(axis, -1);
    sum += difference * difference;
  }
  return sum / 4;
}

ATCA_KERNEL(score, ScoreArgs, kBlockThreads) {
  constexpr int kWarps = kBlockThreads / 32;
  const Patches& grid = args.grid;
  const int lane = threadIdx.x % 32;
  const int patches = cells_in(grid.counts);
  for (int patch = blockIdx.x * kWarps + threadIdx.x / 32; patch < args.samples * patches;
       patch += gridDim.x * kWarps) {
    const Cell corner = corner_of(grid, patch);
    double sum = 0;
    for (int index = lane; index < args.channels * cells_in(grid.patch); index += 32) {
      Cell cell = cell_at(grid.patch, index);
      cell.sample += corner.sample * args.channels;
      bool is_inside = true;
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        cell.at[axis] += corner.at[axis];
        is_inside &= cell.at[axis] < grid.extent.sides[axis];
      }
      if (is_inside) sum += squares_at(args, cell);
    }
    sum = warp_sum(sum);
    if (lane > 0) continue;
    args.target[patch] =
        args.field ? sqrtf(float(sum)) : draw_two(*args.control, patch % patches, ~0u, corner.sample).x;
  }
}

// The difficulties that need no estimator; src/adapt/score.rs defines them.
//
// Fields are [sample][channel][cell] in f32. A warp takes one patch, and its lanes take the cells in turn. It reads
// each field once, and is bound by memory.

#include "random.cuh"
#include "sums.cuh"
#include "tiles.cuh"

ATCA_DEVICE double squares_at(const ScoreArgs& args, int plane, int y, int x) {
  const int height = args.grid.extent[0], width = args.grid.extent[1];
  const auto value = [&](int down, int right) {
    const int row = plane * height + neighbour(y, down, height, args.periodic[0]);
    const int index = row * width + neighbour(x, right, width, args.periodic[1]);
    return double(args.field[index]) - (args.minus ? args.minus[index] : 0);
  };
  if (!args.roughness) return value(0, 0) * value(0, 0);
  const double down = value(1, 0) - value(-1, 0), right = value(0, 1) - value(0, -1);
  return (down * down + right * right) / 4;
}

ATCA_KERNEL(score, ScoreArgs, kBlockThreads) {
  const Patches& grid = args.grid;
  const int lane = threadIdx.x % 32, patches = grid.counts[0] * grid.counts[1], warps = kBlockThreads / 32;
  for (int patch = blockIdx.x * warps + threadIdx.x / 32; patch < args.samples * patches; patch += gridDim.x * warps) {
    const Cell corner = corner_of(grid, patch);
    const int height = min(grid.patch[0], grid.extent[0] - corner.y),
              width = min(grid.patch[1], grid.extent[1] - corner.x);
    double sum = 0;
    for (int index = lane; index < args.channels * height * width; index += 32) {
      const int plane = corner.sample * args.channels + index / width / height;
      sum += squares_at(args, plane, corner.y + index / width % height, corner.x + index % width);
    }
    sum = warp_sum(sum);
    if (lane > 0) continue;
    args.target[patch] =
        args.field ? sqrtf(float(sum)) : draw_two(*args.control, patch % patches, ~0u, corner.sample).x;
  }
}

// A patch's depth in one stage's own schedule. src/adapt/rings.rs defines it.
//
// A thread looks for seeds among the patches within the stage's rings of its own. Those loads hit the L1 cache.
#pragma once

#include "tiles.cuh"

// Calls `visit` with the place of each patch within some `rings` on one axis, and with the ring that it lies in.
template <class Visit>
ATCA_DEVICE void for_each_neighbour(const Patches& grid, int axis, int place, int rings, Visit visit) {
  const int count = grid.counts.sides[axis];
  const int side = grid.patch.sides[axis];
  const int last_length = grid.extent.sides[axis] - (count - 1) * side;
  // A short last patch can bring one more within reach.
  const int most = min(rings + (last_length < side), count - 1);
#pragma unroll 1
  for (int shift = -most; shift <= most; ++shift) {
    const int other = place + shift;
    const bool passes_last = shift > 0 ? place < count - 1 && other >= count : other < -1;
    const int ring = max(shift, -shift) - (passes_last && last_length < side);
    if (ring <= rings) visit(other + (other < 0 ? count : other >= count ? -count : 0), ring);
  }
}

ATCA_DEVICE uint32_t enlisted_depth(const EnlistArgs& args, int patch) {
  const Patches& grid = args.grid;
  const auto keeps_result = [&](int patch) { return args.depths[patch] - args.least_depth <= args.further_depths; };
  int depth = 0;
  if (keeps_result(patch)) {
    depth = args.outer_lists + min(args.steps, int(args.depths[patch] - args.least_depth) + 1);
  } else if (args.outer_lists > 0) {
    const Cell own = cell_at(grid.counts, patch);
    const int rings = args.outer_lists - 1 + args.read_rings;
    for_each_neighbour(grid, 0, own.at[0], rings, [&](int z, int z_ring) {
      for_each_neighbour(grid, 1, own.at[1], rings, [&](int y, int y_ring) {
        for_each_neighbour(grid, 2, own.at[2], rings, [&](int x, int x_ring) {
          const int other = own.sample * cells_in(grid.counts) + index_in(grid.counts.sides, {0, {z, y, x}});
          const int ring = max(z_ring, max(y_ring, x_ring));
          if (keeps_result(other)) depth = max(depth, args.outer_lists - ring);
          if (args.readers && args.readers[other] >= args.least_reader) {
            depth = max(depth, args.outer_lists - max(ring - args.read_rings, 0));
          }
        });
      });
    });
  }
  return depth;
}

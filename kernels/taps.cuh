// Where a convolution's taps fall, in a dense source or in block-sparse storage.
#pragma once

#include "epilogue.cuh"

// The source position of a row's first tap. See src/backend/gemm.rs.
ATCA_DEVICE int first_tap(const ConvArgs& args, int axis, int position, int phase) {
  if (args.phases.sides[axis] == 1) return position * args.stride[axis] - args.padding[axis];
  return position + divided(phase + args.padding[axis], args.phases, axis) - (args.taps[axis] - 1);
}

// Where a tap falls on the axes that have been fixed so far, as the leading parts of three row-major indices.
struct Reach {
  int patch;      // negative past a wall
  int cell;       // in that patch's slot
  int ring_cell;  // in the reader's own slot
};

// Calls `visit` with the number of each tap of an output cell and the site that it reads, which is nowhere for zero.
// A dense source is one patch, and it is the reader's own.
template <class Visit>
ATCA_DEVICE void for_each_tap(const ConvArgs& args, Cell cell, Cell phase, Visit visit) {
  const Tiles& tiles = args.tiles;
  const Patches& grid = args.source_grid;
  const int own_patch = tiles.slots && cell.sample >= 0 ? tiles.order[cell.sample] : 0;
  const Cell origin = in_field(tiles, corner_of(tiles.grid, own_patch), cell);
  const uint32_t readable = args.readable ? *args.readable : 0;

  const auto extend = [&](Reach outer, int axis, int tap) -> Reach {
    const int shift = tap * args.dilation[axis];
    const int unbounded = first_tap(args, axis, origin.at[axis], phase.at[axis]) + shift;
    const int position = wrapped(unbounded, grid.extent.sides[axis], args.periodic[axis]);
    if (outer.patch < 0 || position < 0) return {-1, 0, 0};
    const int place = divided(position, grid.patch, axis);
    const int margin = args.source_margin[axis];
    const int side = grid.patch.sides[axis] + 2 * margin;
    const int from_own_corner = first_tap(args, axis, cell.at[axis] - tiles.margin[axis], phase.at[axis]) + shift;
    return {outer.patch * grid.counts.sides[axis] + place,
            outer.cell * side + position - place * grid.patch.sides[axis] + margin,
            outer.ring_cell * side + from_own_corner + margin};
  };
  const auto site_of = [&](Reach reach) -> Site {
    if (reach.patch < 0) return {-1, 0};
    if (reach.patch == own_patch) return {cell.sample, reach.cell};
    const uint32_t slot = tiles.slots[reach.patch];
    if (slot < readable) return {int(slot), reach.cell};
    return {args.has_rings ? cell.sample : -1, reach.ring_cell};
  };

  const Reach sample = {cell.sample < 0 ? -1 : origin.sample, 0, 0};
  int tap = 0;
#pragma unroll 1
  for (int z = 0; z < args.taps[0]; ++z) {
    const Reach plane = extend(sample, 0, z);
#pragma unroll 1
    for (int y = 0; y < args.taps[1]; ++y) {
      const Reach row = extend(plane, 1, y);
#pragma unroll 1
      for (int x = 0; x < args.taps[2]; ++x) visit(tap++, site_of(extend(row, 2, x)));
    }
  }
}

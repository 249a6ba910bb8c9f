// Where a convolution's taps fall, in a dense source or in block-sparse storage.
#pragma once

#include "epilogue.cuh"

// Where a tap falls on the axes that have been fixed so far, as the leading parts of three row-major indices.
struct Reach {
  int patch;      // negative past a wall
  int cell;       // in that patch's slot
  int ring_cell;  // in the reader's own slot
};

// The outputs of one sample or slot, as they look for their inputs. A dense source is one patch, and it is their own.
struct Reader {
  const ConvSource& source;
  const uint32_t* slots;
  uint32_t readable;
  int own_slot, own_patch;

  // Fixes one more axis, given the tap's distances from the start of the field and from that of the reader's patch.
  ATCA_DEVICE Reach extend(Reach outer, int axis, int in_field, int in_patch) const {
    const Patches& grid = source.grid;
    const int position = padded(in_field, grid.extent.sides[axis], source.edges[axis]);
    if (outer.patch < 0 || position < 0) return {-1, 0, 0};
    const int place = divided(position, grid.patch, axis);
    const int margin = source.margin[axis];
    const int side = grid.patch.sides[axis] + 2 * margin;
    return {outer.patch * grid.counts.sides[axis] + place,
            outer.cell * side + position - place * grid.patch.sides[axis] + margin,
            outer.ring_cell * side + in_patch + margin};
  }

  // The site that a tap reads, which is nowhere for zero.
  ATCA_DEVICE Site site_of(Reach reach) const {
    if (reach.patch < 0) return {-1, 0};
    if (reach.patch == own_patch) return {own_slot, reach.cell};
    const uint32_t slot = slots[reach.patch];
    if (slot < readable) return {int(slot), reach.cell};
    return {source.has_rings ? own_slot : -1, reach.ring_cell};
  }
};

ATCA_DEVICE uint32_t readable_slots(const ConvSource& source) { return source.readable ? *source.readable : 0; }

// The source position of a row's first tap. See src/backend/gemm.rs.
ATCA_DEVICE int first_tap(const ConvArgs& args, int axis, int position, int phase) {
  if (args.phases.sides[axis] == 1) return position * args.stride[axis] - args.padding[axis];
  return position + divided(phase + args.padding[axis], args.phases, axis) - (args.taps[axis] - 1);
}

// Calls `visit` with the number of each tap of an output cell and the site that it reads.
template <class Visit>
ATCA_DEVICE void for_each_tap(const ConvArgs& args, Cell cell, Cell phase, Visit visit) {
  const Tiles& tiles = args.tiles;
  const int own_patch = tiles.slots && cell.sample >= 0 ? tiles.order[cell.sample] : 0;
  const Reader reader = {args.source, tiles.slots, readable_slots(args.source), cell.sample, own_patch};
  const Cell origin = in_field(tiles, corner_of(tiles.grid, own_patch), cell);
  int from_field[3], from_patch[3];
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    from_field[axis] = first_tap(args, axis, origin.at[axis], phase.at[axis]);
    from_patch[axis] = first_tap(args, axis, cell.at[axis] - tiles.margin[axis], phase.at[axis]);
  }
  const auto extend = [&](Reach outer, int axis, int tap) {
    const int shift = tap * args.dilation[axis];
    return reader.extend(outer, axis, from_field[axis] + shift, from_patch[axis] + shift);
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
      for (int x = 0; x < args.taps[2]; ++x) visit(tap++, reader.site_of(extend(row, 2, x)));
    }
  }
}

// Fills ghost cells, and crops them away. src/compile/program/remap.rs defines the result.
//
// Both grids are [sample][channel][cell], of 32-bit words. A thread takes one word of the target. It is bound by
// memory.

#include "tiles.cuh"

ATCA_KERNEL(remap, RemapArgs, kBlockThreads) {
  for_each_index(args.planes * cells_in(args.extent), [&](int index) {
    Cell cell = cell_at(args.extent, index);
    const RemapChannel& channel = args.channels[cell.sample % args.channel_count];
    const Origin* origins = args.origins;
    uint32_t sign = 0;
    int side = -1;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const Origin origin = origins[cell.at[axis]];
      origins += args.extent.sides[axis];
      cell.at[axis] = origin.cell;
      side = max(side, origin.side);
      if (axis == channel.axis) sign = origin.turns << 31;
    }
    const int (&sides)[3] = args.source_sides;
    const bool has_value = side >= 0 && channel.sides_with_values >> side & 1;
    const uint32_t word = has_value ? channel.values[side]
                                    : args.source[cell.sample * sides[0] * sides[1] * sides[2] + index_in(sides, cell)];
    args.target[index] = word ^ sign;
  });
}

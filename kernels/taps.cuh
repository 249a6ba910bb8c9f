// Where a convolution's taps fall.
#pragma once

#include "chain.cuh"

ATCA_DEVICE Cell own_corner(const ConvArgs& args, Cell cell) {
  const int* patch = args.tiles.grid.patch;
  return {cell.sample, cell.y - cell.y % patch[0], cell.x - cell.x % patch[1]};
}

// The source position of a row's first tap. See src/backend/gemm.rs.
ATCA_DEVICE int first_tap(const ConvArgs& args, int axis, int position, int phase) {
  if (args.phases[axis] == 1) return position * args.stride[axis] - args.padding[axis];
  return position + (phase + args.padding[axis]) / args.phases[axis] - (args.taps[axis] - 1);
}

// The offset of a source cell, or -1 if it reads as zero. `own` is the corner of the row's patch, which is active.
ATCA_DEVICE int source_offset(const ConvArgs& args, Cell own, int y, int x) {
  if (y < 0 || x < 0) return -1;
  const Patches& grid = args.tiles.grid;
  const bool outside = uint32_t(y - own.y) >= uint32_t(grid.patch[0]) || uint32_t(x - own.x) >= uint32_t(grid.patch[1]);
  if (args.resting_step >= 0 && outside) {
    if (int(args.tiles.depths[patch_of(grid, own.sample, y, x)]) <= args.resting_step) return -1;
  }
  return offset_of(args.source, {own.sample, y * args.source_extent[1] + x}, 0);
}

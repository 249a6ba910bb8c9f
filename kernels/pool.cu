// Mean and max pooling, which are bound by memory.
//
// A team of lanes takes eight channels of one pooled cell, and its members take the window's cells in turn. Large
// windows have few results, so with one thread for each, a few threads would make all the loads one after another.

#include "epilogue.cuh"
#include "sums.cuh"

// Unlike fmaxf, the maximum keeps a NaN.
ATCA_DEVICE float pooled(const PoolArgs& args, float value, float next) {
  if (!args.takes_max) return value + next;
  return next > value || next != next ? next : value;
}

ATCA_KERNEL(pool, PoolArgs, kBlockThreads) {
  const int vectors = vectors_in(args.epilogue.channels);
  const int items = row_count(args.tiles) * vectors;
  const int team = 1 << args.team_shift;
  // Whole warps stay in the loop, since their lanes exchange values.
  for_each_index(divide_up(items * team, 32) * 32, [&](int index) {
    const int item = index >> args.team_shift;
    const int member = index & (team - 1);
    const int channel = item % vectors * kVector;
    const Cell cell = item < items ? locate(args.tiles, item / vectors) : Cell{-1};
    Vector values[1];
    for (float& value : values[0]) value = args.takes_max ? -INFINITY : 0;
#pragma unroll 1
    for (int place = member; cell.sample >= 0 && place < cells_in(args.window); place += team) {
      Cell from = cell_at(args.window, place);
      bool exists = true;
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        from.at[axis] += cell.at[axis] * args.window.sides[axis];
        exists &= from.at[axis] < args.source_sides[axis];
      }
      if (!exists) continue;
      Vector next;
      load(args.source, {cell.sample, index_in(args.source_sides, from)}, channel, next);
      transform(values, [&](float value, int, int i) { return pooled(args, value, next[i]); });
    }
    for (int distance = team / 2; distance > 0; distance /= 2) {
      transform(values, [&](float value, int, int) { return pooled(args, value, exchange(value, distance)); });
    }
    if (cell.sample < 0 || member > 0) return;

    // A window at a ragged edge has fewer cells.
    int count = 1;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      count *= min(args.window.sides[axis], args.source_sides[axis] - cell.at[axis] * args.window.sides[axis]);
    }
    if (!args.takes_max) transform(values, [&](float value, int, int) { return value / count; });
    run_epilogue(args.epilogue, {site_in(args.tiles, cell)}, channel, values);
  });
}

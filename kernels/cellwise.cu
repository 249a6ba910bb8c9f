// The fused kernels that are no GEMM: concatenation (and with it every plain cell-wise op), selection, resampling, the
// decoder, and the sum of a convolution's splits. A thread computes eight channels of one cell of the listed tiles, and
// neighbouring threads take neighbouring channels. All are bound by memory.

#include "epilogue.cuh"
#include "pointwise.cuh"
#include "taps.cuh"

// Where a source holds the cell of a slot.
ATCA_DEVICE Site site_in_source(const Tiles& tiles, const ConcatSource& source, Cell cell) {
  if (!source.has_slots) {
    const Cell origin = in_field(tiles, corner_of(tiles.grid, tiles.order[cell.sample]), cell);
    return {origin.sample, index_in(tiles.grid.extent.sides, origin)};
  }
  int index = 0;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    const int wider = source.margin[axis] - tiles.margin[axis];
    index = index * (tiles.extent.sides[axis] + 2 * wider) + cell.at[axis] + wider;
  }
  return {cell.sample, index};
}

ATCA_KERNEL(concat, ConcatArgs, kBlockThreads) {
  run_on_cells(args.tiles, args.epilogue, [&](Cell cell, Site own, int channel, Vector& values) {
    // `first` is where this thread's channels begin, counted from the start of the source.
    for (int index = 0, first = channel; index < args.source_count; first -= args.sources[index++].view.channels) {
      const View& source = args.sources[index].view;
      if (first + kVector <= 0 || first >= source.channels) continue;
      const Site site = args.tiles.slots ? site_in_source(args.tiles, args.sources[index], cell) : own;
      if (first % kVector == 0) {
        load(source, site, first, values);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        if (first + i >= 0 && first + i < source.channels) values[i] = load_one(source, site, first + i);
      }
    }
  });
}

ATCA_KERNEL(add_splits, AddSplitsArgs, kBlockThreads) {
  run_on_cells(args.tiles, args.epilogue, [&](Cell, Site site, int channel, Vector& values) {
#pragma unroll 4
    for (int split = 0; split < args.splits; ++split, site.sample += args.tiles.fixed_count) {
      Vector part;
      load_floats(static_cast<const float*>(args.source.data) + offset_of(args.source, site, channel), part);
#pragma unroll
      for (int i = 0; i < kVector; ++i) values[i] += part[i];
    }
  });
}

ATCA_KERNEL(select_channels, SelectArgs, kBlockThreads) {
  run_on_cells(args.tiles, args.epilogue, [&](Cell, Site site, int channel, Vector& values) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const int listed = args.listed[channel + i];
      if (listed >= 0) values[i] = load_one(args.source, site, listed);
    }
  });
}

ATCA_KERNEL(reshape, ReshapeArgs, kBlockThreads) {
  run_on_cells(args.tiles, args.epilogue, [&](Cell, Site site, int channel, Vector& values) {
    const int first = site.cell * args.channels + channel;
    Site from = {site.sample, first / args.source_channels};
    int place = first % args.source_channels;
    if ((args.channels | args.source_channels) % kVector == 0) return load(args.source, from, place, values);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (channel + i < args.channels) values[i] = load_one(args.source, from, place);
      place = (place + 1) % args.source_channels;
      from.cell += place == 0;
    }
  });
}

// A pad or a crop has one share with any weight on each axis, so it reads one cell.
ATCA_KERNEL(resample, ResampleArgs, kBlockThreads) {
  run_on_cells(args.tiles, args.epilogue, [&](Cell cell, Site, int channel, Vector& values) {
    const Tiles& tiles = args.tiles;
    const int own_patch = tiles.slots ? tiles.order[cell.sample] : cell.sample;
    const Reader reader = {args.source, tiles.slots, readable_slots(args.source), cell.sample, own_patch};
    cell = in_field(tiles, corner_of(tiles.grid, own_patch), cell);
    const int* sides = tiles.grid.extent.sides;
    const Share* planes = args.shares + 2 * cell.at[0];
    const Share* rows = args.shares + 2 * (sides[0] + cell.at[1]);
    const Share* columns = args.shares + 2 * (sides[0] + sides[1] + cell.at[2]);
#pragma unroll 1
    for (int line = 0; line < 4; ++line) {
      const Share plane = planes[line / 2], row = rows[line % 2];
      if (plane.weight * row.weight == 0) continue;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const Share column = columns[side];
        if (column.weight == 0) continue;
        Vector next;
        Site site = {cell.sample, plane.cell + row.cell + column.cell};
        if (tiles.slots) {
          const Cell from = cell_at(args.source.grid.extent, site.cell);
          Reach reach = {cell.sample, 0, 0};
#pragma unroll
          for (int axis = 0; axis < 3; ++axis) reach = reader.extend(reach, axis, from.at[axis], 0);
          site = reader.site_of(reach);
        }
        load(args.source.view, site, channel, next);
#pragma unroll
        for (int i = 0; i < kVector; ++i)
          values[i] = fmaf(next[i], plane.weight * row.weight * column.weight, values[i]);
      }
    }
  });
}

ATCA_KERNEL(depth_conv, PerDepthDecoderArgs, kBlockThreads) {
  run_on_cells(args.tiles, args.epilogue, [&](Cell cell, Site site, int channel, Vector& values) {
    int depth = args.uniform_depth;
    if (args.depths) {
      depth = args.depths[args.order ? args.order[cell.sample] : patch_of(args.grid, cell)];
    }
    if (depth == 0) return;
    const int inputs = vectors_in(args.source.channels) * kVector,
              outputs = vectors_in(args.epilogue.channels) * kVector;
    const float* weights = args.weights + size_t(min(depth, args.deepest) - 1) * (inputs + 1) * outputs + channel;
    load_floats(weights + inputs * outputs, values);
    for (int first = 0; first < inputs; first += kVector)
      add_pointwise(args.source, site, first, weights, outputs, values);
  });
}

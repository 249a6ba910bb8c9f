// Between fields and patches: gathering windows, drawing their noise, blending them back, and scattering slots.
//
// Fields are [sample][channel][cell] and windows are [row][channel][cell], both f32. A thread takes one element
// of the output, so none needs atomics. The scatter touches only the active patches. All are bound by memory.

#include "epilogue.cuh"
#include "random.cuh"

ATCA_DEVICE int window_count(const Windows& windows) { return windows.count ? *windows.count : windows.fixed_count; }

// The element of the field that an element of the packed windows stands for. Past a wall, `cell` is negative.
struct FieldElement {
  int sample, channel, cell;
};

template <class Body>
ATCA_DEVICE void for_each_window_element(const Windows& windows, Body body) {
  const Patches& grid = windows.grid;
  for_each_index(window_count(windows) * windows.channels * cells_in(windows.extent), [&](int index) {
    const Cell local = cell_at(windows.extent, index);
    const int row = local.sample / windows.channels;
    Cell cell = corner_of(grid, windows.order ? windows.order[row] : row);
    bool is_inside = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const int position = cell.at[axis] + local.at[axis] - windows.halo[axis];
      cell.at[axis] = wrapped(position, grid.extent.sides[axis], windows.periodic[axis]);
      is_inside &= cell.at[axis] >= 0;
    }
    body(index, FieldElement{cell.sample, local.sample % windows.channels,
                             is_inside ? index_in(grid.extent.sides, cell) : -1});
  });
}

ATCA_KERNEL(gather, GatherArgs, kBlockThreads) {
  const Windows& windows = args.windows;
  if (args.one_cell) {
    return for_each_index(window_count(windows) * windows.channels, [&](int index) {
      const int sample = corner_of(windows.grid, windows.order[index / windows.channels]).sample;
      args.target[index] = args.source[sample * windows.channels + index % windows.channels];
    });
  }
  const int cells = cells_in(windows.grid.extent);
  for_each_window_element(windows, [&](int index, FieldElement from) {
    args.target[index] =
        from.cell < 0 ? 0 : args.source[(from.sample * windows.channels + from.channel) * cells + from.cell];
  });
}

// The Box-Muller transform, keyed by the cell's number in the whole field.
ATCA_DEVICE float normal(const NoiseArgs& args, FieldElement at) {
  const Cell cell = cell_at(args.windows.grid.extent, at.cell);
  uint32_t number = 0;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    const uint32_t room = args.last[axis] - args.origin[axis], own = cell.at[axis];
    const uint32_t position = own <= room ? args.origin[axis] + own : (own - room - 1) % (args.last[axis] + 1);
    number = number * (args.last[axis] + 1) + position;
  }
  const float2 drawn = draw_two(*args.control, number, args.step << 16 | at.channel, at.sample);
  return sqrtf(-2 * logf(drawn.x)) * cospif(2 * drawn.y);
}

ATCA_KERNEL(noise, NoiseArgs, kBlockThreads) {
  for_each_window_element(args.windows, [&](int index, FieldElement at) {
    args.target[index] = at.cell < 0 ? 0 : args.sigma * normal(args, at);
  });
}

ATCA_KERNEL(blend, BlendArgs, kBlockThreads) {
  const Windows& windows = args.windows;
  const Patches& grid = windows.grid;
  const int active = window_count(windows);
  for_each_index(args.samples * windows.channels * cells_in(grid.extent), [&](int index) {
    const Cell cell = cell_at(grid.extent, index);
    const int sample = cell.sample / windows.channels;
    const int channel = cell.sample % windows.channels;
    const float base = args.base[index];
    float correction = 0;
#pragma unroll
    for (int pick = 0; pick < 8; ++pick) {
      int patch = sample;
      int local = 0;
      float weight = 1;
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        const Cover cover = args.covers[axis][2 * cell.at[axis] + (pick >> (2 - axis) & 1)];
        patch = patch * grid.counts.sides[axis] + cover.place;
        local = local * windows.extent.sides[axis] + cover.local;
        weight *= cover.weight;
      }
      if (weight == 0) continue;
      const int row = args.rows[patch];
      if (row >= active) continue;
      const float refined = args.refined[(row * windows.channels + channel) * cells_in(windows.extent) + local];
      correction += weight * (args.holds_fields ? refined - base : refined);
    }
    args.target[index] = base + correction;
  });
}

ATCA_KERNEL(scatter, ScatterArgs, kBlockThreads) {
  const Tiles& tiles = args.tiles;
  const Patches& grid = tiles.grid;
  const int channels = args.values.channels;
  const int cells = cells_in(grid.extent);
  for_each_index(row_count(tiles), [&](int row) {
    const Cell cell = locate(tiles, row);
    if (cell.sample < 0) return;
    const Cell origin = in_field(tiles, corner_of(grid, tiles.order[cell.sample]), cell);
    const Site site = {origin.sample, index_in(grid.extent.sides, origin)};
    float* target = args.target + site.sample * channels * cells + site.cell;
    for (int channel = 0; channel < channels; ++channel) {
      const float start = args.onto.data ? load_one(args.onto, site, channel) : 0;
      target[channel * cells] = start + load_one(args.values, site_in(tiles, cell), channel);
    }
  });
}

// Isolated patches: gathering windows, drawing their noise, and blending them back.
//
// Fields are [sample][channel][cell] and windows are [row][channel][cell], both f32. A thread takes one element
// of the output, so the blend is a gather and needs no atomics. All three are bound by memory.

#include "random.cuh"
#include "tiles.cuh"

ATCA_DEVICE int window_count(const Windows& windows) { return windows.count ? *windows.count : windows.fixed_count; }

ATCA_DEVICE int window_side(const Windows& windows, int axis) {
  return windows.grid.patch[axis] + 2 * windows.halo[axis];
}

// The element of the field that an element of the packed windows stands for. Past a wall, `cell` is negative.
struct Origin {
  int sample, channel, cell;
};

template <class Body>
ATCA_DEVICE void for_each_window_element(const Windows& windows, Body body) {
  const Patches& grid = windows.grid;
  const int width = window_side(windows, 1), area = window_side(windows, 0) * width;
  for_each_index(window_count(windows) * windows.channels * area, [&](int index) {
    const int row = index / area / windows.channels;
    const Cell corner = corner_of(grid, windows.order ? windows.order[row] : row);
    const int y = wrapped(corner.y + index % area / width - windows.halo[0], grid.extent[0], windows.periodic[0]);
    const int x = wrapped(corner.x + index % width - windows.halo[1], grid.extent[1], windows.periodic[1]);
    body(index, Origin{corner.sample, index / area % windows.channels, y < 0 || x < 0 ? -1 : y * grid.extent[1] + x});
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
  const int cells = windows.grid.extent[0] * windows.grid.extent[1];
  for_each_window_element(windows, [&](int index, Origin from) {
    args.target[index] =
        from.cell < 0 ? 0 : args.source[(from.sample * windows.channels + from.channel) * cells + from.cell];
  });
}

// The Box-Muller transform.
ATCA_DEVICE float normal(const Control& control, uint32_t step, Origin at) {
  const float2 drawn = draw_two(control, at.cell, step << 16 | at.channel, at.sample);
  return sqrtf(-2 * logf(drawn.x)) * cospif(2 * drawn.y);
}

ATCA_KERNEL(noise, NoiseArgs, kBlockThreads) {
  for_each_window_element(args.windows, [&](int index, Origin at) {
    args.target[index] = at.cell < 0 ? 0 : args.sigma * normal(*args.control, args.step, at);
  });
}

ATCA_KERNEL(blend, BlendArgs, kBlockThreads) {
  const Windows& windows = args.windows;
  const Patches& grid = windows.grid;
  const int cells = grid.extent[0] * grid.extent[1], active = window_count(windows);
  for_each_index(args.samples * windows.channels * cells, [&](int index) {
    const int sample = index / cells / windows.channels, channel = index / cells % windows.channels;
    const float base = args.base[index];
    float correction = 0;
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const Cover y = args.row_covers[index % cells / grid.extent[1] * 2 + corner / 2];
      const Cover x = args.column_covers[index % grid.extent[1] * 2 + corner % 2];
      if (y.weight == 0 || x.weight == 0) continue;
      const int row = args.rows[(sample * grid.counts[0] + y.place) * grid.counts[1] + x.place];
      if (row >= active) continue;
      const int line = (row * windows.channels + channel) * window_side(windows, 0) + y.local;
      const float refined = args.refined[line * window_side(windows, 1) + x.local];
      correction += y.weight * x.weight * (args.holds_fields ? refined - base : refined);
    }
    args.target[index] = base + correction;
  });
}

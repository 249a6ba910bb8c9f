// Walking a list of tiles. The cells of all tiles, one tile after another, are the rows of a kernel's work.
#pragma once

#include "args.cuh"
#include "device.cuh"

// A cell of the batch. A row that stands for no cell has a negative sample.
struct Cell {
  int sample, y, x;
};

ATCA_DEVICE int divide_up(int value, int divisor) { return (value + divisor - 1) / divisor; }

// `position` on an axis: wrapped round if the axis is periodic, and otherwise -1 past its ends.
ATCA_DEVICE int wrapped(int position, int length, bool periodic) {
  if (position >= 0 && position < length) return position;
  return periodic ? (position % length + length) % length : -1;
}

// The position one `shift` away. Past a wall, a cell is its own neighbour.
ATCA_DEVICE int neighbour(int position, int shift, int length, bool periodic) {
  const int next = position + shift;
  if (next >= 0 && next < length) return next;
  return periodic ? next - shift * length : position;
}

// The number, across the batch, of the patch that holds a cell.
ATCA_DEVICE int patch_of(const Patches& grid, int sample, int y, int x) {
  return (sample * grid.counts[0] + y / grid.patch[0]) * grid.counts[1] + x / grid.patch[1];
}

ATCA_DEVICE Cell corner_of(const Patches& grid, int patch) {
  const int row = patch / grid.counts[1];
  return {row / grid.counts[0], row % grid.counts[0] * grid.patch[0], patch % grid.counts[1] * grid.patch[1]};
}

ATCA_DEVICE int first_tile(const Tiles& tiles) { return tiles.skipped ? *tiles.skipped : 0; }

ATCA_DEVICE int tile_count(const Tiles& tiles) {
  return tiles.count ? *tiles.count - first_tile(tiles) : tiles.fixed_count;
}

// In a list of whole samples or windows.
ATCA_DEVICE int sample_of(const Tiles& tiles, int tile) { return tiles.order ? tiles.order[tile] : tile; }

ATCA_DEVICE int tile_side(const Tiles& tiles, int axis) { return tiles.grid.patch[axis] + 2 * tiles.margin[axis]; }

ATCA_DEVICE int tile_area(const Tiles& tiles) { return tile_side(tiles, 0) * tile_side(tiles, 1); }

ATCA_DEVICE int row_count(const Tiles& tiles) { return tile_count(tiles) * tile_area(tiles); }

// Margins overlap, so a cell belongs to its own patch if that is active, and else to the first active one in reach.
ATCA_DEVICE int owner_of(const Tiles& tiles, Cell cell) {
  const int own = patch_of(tiles.grid, cell.sample, cell.y, cell.x);
  if (tiles.depths[own] > 0) return own;
#pragma unroll 1
  for (int probe = 0; probe < 9; ++probe) {
    const int y = wrapped(cell.y + (probe / 3 - 1) * tiles.margin[0], tiles.grid.extent[0], true);
    const int x = wrapped(cell.x + (probe % 3 - 1) * tiles.margin[1], tiles.grid.extent[1], true);
    const int near = patch_of(tiles.grid, cell.sample, y, x);
    if (tiles.depths[near] > 0) return near;
  }
  return -1;
}

// The cell of a row below `row_count`.
ATCA_DEVICE Cell locate(const Tiles& tiles, int row) {
  const Patches& grid = tiles.grid;
  const int width = tile_side(tiles, 1), area = tile_area(tiles), tile = first_tile(tiles) + row / area;
  const int patch = tiles.order ? tiles.order[tile] : tile;
  const Cell corner = corner_of(grid, patch);
  const int dy = row % area / width - tiles.margin[0], dx = row % area % width - tiles.margin[1];
  const int y = corner.y + dy, x = corner.x + dx;
  const Cell none = {-1, 0, 0};
  if (y >= grid.extent[0] + tiles.margin[0] || x >= grid.extent[1] + tiles.margin[1]) return none;
  if (tiles.margin[0] == 0 && tiles.margin[1] == 0) return {corner.sample, y, x};
  const Cell cell = {corner.sample, wrapped(y, grid.extent[0], true), wrapped(x, grid.extent[1], true)};
  return owner_of(tiles, cell) == patch ? cell : none;
}

// Calls `body` for each index below `count`, spread over the whole launch.
template <class Body>
ATCA_DEVICE void for_each_index(int count, Body body) {
  const uint32_t stride = gridDim.x * kBlockThreads;
  for (uint32_t index = blockIdx.x * kBlockThreads + threadIdx.x; index < uint32_t(count); index += stride) {
    body(int(index));
  }
}

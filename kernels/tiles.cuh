// Walking a list of tiles. The cells of all tiles, one tile after another, are the rows of a kernel's work.
#pragma once

#include "args.cuh"
#include "device.cuh"

// A cell of the batch. A row that stands for no cell has a negative sample.
struct Cell {
  int sample;
  int at[3];
};

ATCA_DEVICE int divide_up(int value, int divisor) { return (value + divisor - 1) / divisor; }

// `position` on an axis: wrapped round if the axis is periodic, and otherwise -1 past its ends.
ATCA_DEVICE int wrapped(int position, int length, bool periodic) {
  if (position >= 0 && position < length) return position;
  return periodic ? (position % length + length) % length : -1;
}

// The cell that `position` stands for past an edge of any kind, or -1 for zeros.
ATCA_DEVICE int padded(int position, int length, uint32_t edge) {
  if (uint32_t(position) < uint32_t(length)) return position;
  if (edge == kZeros) return -1;
  if (edge == kReplicate) return position < 0 ? 0 : length - 1;
  const int period = edge == kCircular ? length : max(2 * length - 2, 1);
  const int turned = position % period + (position % period < 0 ? period : 0);
  return turned < length ? turned : period - turned;
}

// The position one `shift` away. Past a wall, a cell is its own neighbour.
ATCA_DEVICE int neighbour(int position, int shift, int length, bool periodic) {
  const int next = position + shift;
  if (next >= 0 && next < length) return next;
  return periodic ? next - shift * length : position;
}

// A value of at most 31 bits over one side, by Granlund and Montgomery's multiplication.
ATCA_DEVICE int divided(int value, const Extent& extent, int axis) {
  return (__umulhi(value, extent.multipliers[axis]) + value) >> extent.shifts[axis];
}

ATCA_DEVICE int cells_in(const Extent& extent) { return extent.sides[0] * extent.sides[1] * extent.sides[2]; }

// The cell with this row-major index in a batch of samples of `extent`.
ATCA_DEVICE Cell cell_at(const Extent& extent, int index) {
  Cell cell;
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) {
    const int outer = divided(index, extent, axis);
    cell.at[axis] = index - outer * extent.sides[axis];
    index = outer;
  }
  cell.sample = index;
  return cell;
}

// The row-major index of a cell within its sample.
ATCA_DEVICE int index_in(const int (&sides)[3], Cell cell) {
  return (cell.at[0] * sides[1] + cell.at[1]) * sides[2] + cell.at[2];
}

// The number, across the batch, of the patch that holds a cell of the field.
ATCA_DEVICE int patch_of(const Patches& grid, Cell cell) {
  int patch = cell.sample;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis)
    patch = patch * grid.counts.sides[axis] + divided(cell.at[axis], grid.patch, axis);
  return patch;
}

ATCA_DEVICE Cell corner_of(const Patches& grid, int patch) {
  Cell corner = cell_at(grid.counts, patch);
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) corner.at[axis] *= grid.patch.sides[axis];
  return corner;
}

// The last patch of an axis is short where the patch size does not divide the field.
ATCA_DEVICE int patch_length(const Patches& grid, Cell corner, int axis) {
  return min(grid.patch.sides[axis], grid.extent.sides[axis] - corner.at[axis]);
}

ATCA_DEVICE int first_tile(const Tiles& tiles) { return tiles.skipped ? *tiles.skipped : 0; }

ATCA_DEVICE int tile_count(const Tiles& tiles) {
  return tiles.count ? *tiles.count - first_tile(tiles) : tiles.fixed_count;
}

// In a list of whole samples or windows.
ATCA_DEVICE int sample_of(const Tiles& tiles, int tile) { return tiles.order ? tiles.order[tile] : tile; }

ATCA_DEVICE int tile_area(const Tiles& tiles) { return cells_in(tiles.walked); }

ATCA_DEVICE int row_count(const Tiles& tiles) { return tile_count(tiles) * tile_area(tiles); }

// The cell of the field that a cell of a slot stands for. A margin always wraps round.
ATCA_DEVICE Cell in_field(const Tiles& tiles, Cell corner, Cell cell) {
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    const int position = corner.at[axis] + cell.at[axis] - tiles.margin[axis];
    corner.at[axis] = wrapped(position, tiles.grid.extent.sides[axis], true);
  }
  return corner;
}

// Whether a slot keeps a cell: one of its patch's own, or one of its margin that lies in a patch without a slot.
ATCA_DEVICE bool keeps(const Tiles& tiles, Cell cell) {
  const Cell corner = corner_of(tiles.grid, tiles.order[cell.sample]);
  bool is_own = true;
  bool is_in_reach = true;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    const int length = patch_length(tiles.grid, corner, axis);
    is_own &= uint32_t(cell.at[axis] - tiles.margin[axis]) < uint32_t(length);
    is_in_reach &= cell.at[axis] < length + 2 * tiles.margin[axis];
  }
  if (is_own || !is_in_reach || !tiles.filled) return is_own;
  return tiles.slots[patch_of(tiles.grid, in_field(tiles, corner, cell))] >= *tiles.filled;
}

// The cell of a row below `row_count`. Its sample is its slot where the tiles are slots.
ATCA_DEVICE Cell locate(const Tiles& tiles, int row) {
  Cell cell = cell_at(tiles.walked, row);
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) cell.at[axis] += tiles.start[axis];
  cell.sample += first_tile(tiles);
  if (!tiles.slots) {
    cell.sample = sample_of(tiles, cell.sample);
  } else if (!keeps(tiles, cell)) {
    cell.sample = -1;
  }
  return cell;
}

// Calls `body` for each index below `count`, spread over the whole launch.
template <class Body>
ATCA_DEVICE void for_each_index(int count, Body body) {
  const uint32_t stride = gridDim.x * kBlockThreads;
  for (uint32_t index = blockIdx.x * kBlockThreads + threadIdx.x; index < uint32_t(count); index += stride) {
    body(int(index));
  }
}

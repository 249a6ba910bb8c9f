// Brings all the inputs of a block's bricks into shared memory, each cell once. src/backend/cuda/staged.rs plans them.
//
// Padding, wrapping, ragged tiles and resting neighbours all end here. So does a planar field, which is scaled and
// rounded on the way, and a concatenation of two tensors. A GroupNorm and its activation are applied in place.
#pragma once

#include "statistics.cuh"
#include "taps.cuh"

namespace staged {

constexpr int kThreads = kStagedRows;
constexpr int kChunkBytes = 16;  // eight channels of one cell
constexpr int kMaxVectors = 8;

// Some bundles of one tile. Positions and counts are in bundles.
struct alignas(16) Brick {
  int sample;  // or slot; negative past the end of the list
  int patch;
  int field_sample;
  int in_tile[3], in_field[3];
  int counts[3];  // fewer than the brick's sides at a ragged edge
};
static_assert(sizeof(Brick) == kBrickBytes);

// Shared memory holds the bricks, the first output of each row, and then the inputs.
ATCA_DEVICE Brick* bricks() { return reinterpret_cast<Brick*>(shared_memory()); }
ATCA_DEVICE Site* row_sites() { return reinterpret_cast<Site*>(bricks() + kMaxBricks); }
ATCA_DEVICE char* inputs() { return reinterpret_cast<char*>(row_sites() + kStagedRows); }

// The skew puts the inputs of any eight consecutive rows on different banks.
ATCA_DEVICE char* input_cell(const StagedArgs& args, int cell) {
  return inputs() + (cell * args.vectors + (cell >> args.skew_shift)) * kChunkBytes;
}

// `place` is a brick's position among those of a tile of the list.
ATCA_DEVICE Brick describe(const StagedArgs& args, Cell place) {
  const Tiles& tiles = args.tiles;
  Brick brick = {-1};
  if (place.sample >= tile_count(tiles)) return brick;
  const int tile = first_tile(tiles) + place.sample;
  const int listed = sample_of(tiles, tile);
  const Cell corner = corner_of(tiles.grid, listed);
  brick.sample = tiles.slots ? tile : listed;
  brick.patch = listed;
  brick.field_sample = corner.sample;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    brick.in_tile[axis] = place.at[axis] * args.brick.sides[axis];
    const int ring = tiles.margin[axis];
    const int length = patch_length(tiles.grid, corner, axis) + 2 * ring;
    brick.in_field[axis] = corner.at[axis] - ring + brick.in_tile[axis];
    brick.counts[axis] = min(args.brick.sides[axis], length - brick.in_tile[axis]);
    if (brick.counts[axis] <= 0) brick.sample = -1;
  }
  return brick;
}

// Where the first member of a row's bundle is stored.
ATCA_DEVICE Site site_of_row(const StagedArgs& args, int row) {
  Cell cell = cell_at(args.brick, row);
  if (cell.sample >= args.block_bricks) return {-1, 0};
  const Brick& brick = bricks()[cell.sample];
  cell.sample = brick.sample;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    if (cell.at[axis] >= brick.counts[axis]) cell.sample = -1;
    cell.at[axis] = (brick.in_tile[axis] + cell.at[axis]) * args.bundle.sides[axis] + args.target_margin[axis];
  }
  return {cell.sample, index_in(args.target_sides, cell)};
}

// The site that one of the block's input cells comes from. It is nowhere for a cell that no output needs.
template <bool kSparse>
ATCA_DEVICE Site source_of(const StagedArgs& args, int index, uint32_t readable) {
  const Cell cell = cell_at(args.reach_of_brick, index);
  const Brick brick = bricks()[min(cell.sample, args.block_bricks - 1)];
  const Reader reader = {args.source, args.tiles.slots, readable, brick.sample, brick.patch};
  bool is_needed = cell.sample < args.block_bricks && brick.sample >= 0;
  Reach reach = {brick.field_sample, 0, 0};
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    is_needed &= cell.at[axis] < (brick.counts[axis] - 1) * args.step[axis] + args.reach[axis];
    const int shift = cell.at[axis] - args.before[axis];
    const int in_field = brick.in_field[axis] * args.step[axis] + shift;
    if constexpr (kSparse) {
      reach = reader.extend(reach, axis, in_field, brick.in_tile[axis] * args.step[axis] + shift);
    } else {
      const int side = args.source.grid.extent.sides[axis];
      const int position = padded(in_field, side, args.source.edges[axis]);
      is_needed &= position >= 0;
      reach.cell = reach.cell * side + max(position, 0);
    }
  }
  if (!is_needed) return {-1, 0};
  return kSparse ? reader.site_of(reach) : Site{brick.field_sample, reach.cell};
}

// Each lane finds one cell. Teams of lanes then copy a cell each in turn, so that the reads coalesce.
template <bool kSparse>
ATCA_DEVICE void copy_cells(const StagedArgs& args) {
  const uint32_t readable = readable_slots(args.source);
  const int teams = 32 >> args.team_shift;
  const int team = threadIdx.x % 32 >> args.team_shift;
  const int vector = threadIdx.x % 32 - (team << args.team_shift);
  const int own_vectors = vectors_in(args.source.view.channels);
  const bool is_joined = vector >= own_vectors;
  const char* values = static_cast<const char*>(is_joined ? args.joined : args.source.view.data) +
                       (is_joined ? vector - own_vectors : vector) * kChunkBytes;
  const uint32_t cell_bytes = (is_joined ? args.vectors - own_vectors : own_vectors) * kChunkBytes;
#pragma unroll 1
  for (int index = threadIdx.x; index < args.input_cells; index += kThreads) {
    const Site site = source_of<kSparse>(args, index, readable);
    const int own_cell = site.sample < 0 ? -1 : site.sample * args.source_cells + site.cell;
    const int own_target = input_cell(args, index) - inputs();
#pragma unroll
    for (int turn = 0; turn < kMaxVectors; ++turn) {
      if (turn * teams >= 32) break;
      const int cell = warp_read(own_cell, turn * teams + team);
      char* target = inputs() + warp_read(own_target, turn * teams + team) + vector * kChunkBytes;
      if (vector < args.vectors) copy_async(target, values + uint64_t(uint32_t(max(cell, 0))) * cell_bytes, cell >= 0);
    }
  }
  commit_copies();
}

// Four channels of a planar input. The last of them that exists is repeated, and meets zero weights.
ATCA_DEVICE void load_planar(const PlanarChannel* channels, Site site, float* values) {
  float minus[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values[i] = channels[i].field[site.sample * channels[i].sample_stride + site.cell * channels[i].cell_stride];
    minus[i] = channels[i].minus ? channels[i].minus[site.sample * channels[i].minus_stride + site.cell] : 0;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = (values[i] - minus[i] + channels[i].shift) * channels[i].scale;
}

template <Format kFormat>
ATCA_DEVICE void convert_cells(const StagedArgs& args) {
#pragma unroll 1
  for (int index = threadIdx.x; index < args.input_cells; index += kThreads) {
    const Site site = source_of<false>(args, index, 0);
#pragma unroll
    for (int first = 0; first < kMaxPlanarInputs; first += kVector) {
      if (first >= args.planar_inputs) break;
      Vector values = {};
      if (site.sample >= 0) {
        load_planar(args.planar + first, site, values);
        if (first + 4 < args.planar_inputs) load_planar(args.planar + first + 4, site, values + 4);
      }
      *reinterpret_cast<uint4*>(input_cell(args, index) + first / kVector * kChunkBytes) = packed<kFormat>(values);
    }
  }
}

// The statistics are finished while the copies are in flight. Their scales take the room of the spare bricks.
template <Format kFormat>
ATCA_DEVICE void normalise_cells(const StagedArgs& args) {
  const Scales scales(bricks() + 1, args.vectors * kVector);
  find_scales<kThreads>(args.norm, bricks()[0].sample, scales);
  wait_for_copies<0>();
  __syncthreads();
#pragma unroll 1
  for (int index = threadIdx.x; index < args.input_cells; index += kThreads) {
    if (source_of<false>(args, index, 0).sample < 0) continue;  // a wall's padding stays zero
    uint4* chunks = reinterpret_cast<uint4*>(input_cell(args, index));
#pragma unroll 1
    for (int vector = 0; vector < args.vectors; ++vector) {
      Vector values[1];
      unpack_cells<kFormat>({chunks[vector]}, values);
      scales.apply(vector * kVector, values);
      if (args.is_activated) activate(args.activation, values);
      chunks[vector] = packed<kFormat>(values[0]);
    }
  }
}

// The inputs are whole once every thread has waited for its copies, and passed a barrier.
template <Format kFormat>
ATCA_DEVICE void stage_inputs(const StagedArgs& args) {
  if (args.planar_inputs > 0) {
    convert_cells<kFormat>(args);
  } else if (args.source.readable) {
    copy_cells<true>(args);
  } else {
    copy_cells<false>(args);
    if (args.norm.groups > 0) normalise_cells<kFormat>(args);
  }
}

}  // namespace staged

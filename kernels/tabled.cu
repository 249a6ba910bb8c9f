// A staged convolution in f16 on whole patches, whose addresses the host has put in tables.
//
// The product is that of staged.cu. A short list gives each block a single item, so the time is that of one block's
// instructions and loads in a row, and this kernel has few of both. A thread finds one neighbour of one patch, and a
// table then says where each input cell lies in which neighbour. A dense field is cut into patches of one brick. The
// epilogue works on pairs of halves, or else writes a planar field, which for slots takes the place of a scatter.

#include "halves.cuh"
#include "staged.cuh"

namespace tabled {

using staged::kChunkBytes;
using staged::kThreads;

// For each brick and neighbour, the first cell of the source's patch there. A negative cell stands for the own slot's
// ring. The first cell of each brick's target follows.
ATCA_DEVICE Site* origins(const TabledArgs& args) { return &shared_at<Site>(args.origins_at); }

ATCA_DEVICE Site* targets(const TabledArgs& args) {
  return origins(args) + args.staged.block_bricks * cells_in(args.neighbours);
}

ATCA_DEVICE void warm(const void* table, int bytes) {
#pragma unroll 1
  for (int at = threadIdx.x * kSectorBytes; at < bytes; at += kThreads * kSectorBytes) {
    bring_into_cache(static_cast<const char*>(table) + at);
  }
}

ATCA_DEVICE void find_origins(const TabledArgs& args, int first_tile, int tiles) {
  const StagedArgs& staged = args.staged;
  const uint32_t readable = readable_slots(staged.source);
#pragma unroll 1
  for (int index = threadIdx.x; index < staged.block_bricks * cells_in(args.neighbours); index += kThreads) {
    const Cell neighbour = cell_at(args.neighbours, index);
    const int tile = first_tile + neighbour.sample;
    const Cell own = cell_at(args.counts, sample_of(staged.tiles, min(tile, tiles - 1)));
    bool exists = tile < tiles;
    bool is_own = true;
    int patch = own.sample;
    Site source = {own.sample, 0};
    Site target = {args.target_has_slots ? tile : own.sample, 0};
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const int count = args.counts.sides[axis];
      const int moved = own.at[axis] + neighbour.at[axis] - args.neighbours.sides[axis] / 2;
      const int place = moved < 0 ? count - 1 : moved == count ? 0 : moved;
      exists &= place == moved || args.periodic[axis];
      is_own &= moved == own.at[axis];
      patch = patch * count + place;
      source.cell += place * args.source_steps[axis];
      target.cell += place * args.target_steps[axis];
    }
    if (staged.source.readable) {
      const uint32_t slot = staged.tiles.slots[patch];
      source = slot < readable ? Site{int(slot), 0} : Site{args.has_rings ? tile : -1, -1};
    }
    origins(args)[index] = {exists ? source.sample : -1, source.cell};
    if (is_own) targets(args)[neighbour.sample] = {exists ? target.sample : -1, target.cell};
  }
}

// In one load.
ATCA_DEVICE TabledCell cell_in(const TabledCell* cells, uint32_t index) {
  const uint2 words = reinterpret_cast<const uint2*>(cells)[index];
  return {uint16_t(words.x), uint16_t(words.x >> 16), int(words.y)};
}

ATCA_DEVICE Site site_of(const TabledArgs& args, TabledCell cell) {
  const Site origin = origins(args)[cell.origin];
  return {origin.sample, origin.cell < 0 ? cell.in_ring : origin.cell + cell.distance};
}

// Teams of lanes copy a cell each, so that the reads coalesce.
ATCA_DEVICE void copy_cells(const TabledArgs& args, const TabledCell* cells) {
  constexpr int kAtOnce = 5;
  const StagedArgs& staged = args.staged;
  const int teams = kThreads >> staged.team_shift;
  const int team = threadIdx.x >> staged.team_shift;
  const int vector = threadIdx.x - (team << staged.team_shift);
  const int end = vector < staged.vectors ? staged.input_cells : 0;
  const uint4* values = static_cast<const uint4*>(staged.source.view.data) + vector;
#pragma unroll 1
  for (int first = team; first < end; first += kAtOnce * teams) {
    Site sites[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) sites[i] = site_of(args, cell_in(cells, min(first + i * teams, end - 1)));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const uint32_t cell = max(sites[i].sample, 0) * staged.source_cells + sites[i].cell;
      char* target = staged::input_cell(staged, first + i * teams) + vector * kChunkBytes;
      if (first + i * teams < end) copy_async(target, values + cell * staged.vectors, sites[i].sample >= 0);
    }
  }
}

ATCA_DEVICE void convert_cells(const TabledArgs& args, const TabledCell* cells) {
  constexpr int kAtOnce = 4;
  const StagedArgs& staged = args.staged;
#pragma unroll 1
  for (int first = threadIdx.x; first < staged.input_cells; first += kAtOnce * kThreads) {
    Site sites[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      sites[i] = site_of(args, cell_in(cells, min(first + i * kThreads, staged.input_cells - 1)));
#pragma unroll
    for (int channel = 0; channel < kMaxPlanarInputs; channel += kVector) {
      if (channel >= staged.planar_inputs) break;
      Vector values[kAtOnce] = {};
#pragma unroll
      for (int half = 0; half < kVector; half += 4) {
        if (channel + half >= staged.planar_inputs) break;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          staged::load_planar(staged.planar + channel + half, {max(sites[i].sample, 0), sites[i].cell},
                              values[i] + half);
        }
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * kThreads >= staged.input_cells) break;
        uint4* target = reinterpret_cast<uint4*>(staged::input_cell(staged, first + i * kThreads)) + channel / kVector;
        *target = sites[i].sample < 0 ? make_uint4(0, 0, 0, 0) : packed<kPackedF16>(values[i]);
      }
    }
  }
}

// Each op rounds its result, as a layer of its own in f16 would.
ATCA_DEVICE void finish_in_halves(const TabledArgs& args, const Site (&sites)[kThreadRows], int channel,
                                  const Vector (&values)[kThreadRows]) {
  constexpr uint32_t kOnes = 0x3c003c00;
  constexpr uint32_t kHalves = 0x38003800;
  uint32_t pairs[kThreadRows][4];
  uint32_t chunks[kThreadRows];
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) {
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[row][i] = pack_halves(values[row][2 * i], values[row][2 * i + 1]);
    chunks[row] =
        (max(sites[row].sample, 0) * args.target_cells + sites[row].cell) * args.target_vectors + channel / kVector;
  }
#pragma unroll 1
  for (int index = 0; index < args.op_count; ++index) {
    const HalfOp& op = args.ops[index];
    uint4* const data = static_cast<uint4*>(op.data);
    if (op.operation == kStore) {
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        if (sites[row].sample >= 0)
          data[chunks[row]] = make_uint4(pairs[row][0], pairs[row][1], pairs[row][2], pairs[row][3]);
      }
    } else if (op.operation == kAdd) {
      uint4 added[kThreadRows];
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        added[row] = make_uint4(0, 0, 0, 0);
        if (sites[row].sample >= 0) added[row] = data[chunks[row]];
      }
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        const uint32_t four[4] = {added[row].x, added[row].y, added[row].z, added[row].w};
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[row][i] = multiply_add_halves(four[i], kOnes, pairs[row][i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kThreadRows; ++i) {
        pairs[i / 4][i % 4] = activated(multiply_halves(pairs[i / 4][i % 4], kHalves), op.activation);
      }
    }
  }
}

// The field has at most eight channels, so a thread holds all of them. Its rows are eight apart, and each output takes
// those before its own end.
ATCA_DEVICE void finish_in_field(const TabledArgs& args, const Site (&sites)[kThreadRows], int first_row,
                                 const int (&ends)[kMaxFieldOutputs], Vector (&values)[kThreadRows]) {
  const FieldWrite& field = args.field;
  float added[kVector][kThreadRows][1] = {};
#pragma unroll
  for (int channel = 0; channel < kVector; ++channel) {
    if (channel >= field.channels || !field.added) break;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const int offset = sites[row].sample * field.added_stride + sites[row].cell + channel * args.target_cells;
      load_if(sites[row].sample >= 0, added[channel][row], field.added + offset);
    }
  }
#pragma unroll
  for (int channel = 0; channel < kVector; ++channel) {
    if (channel >= field.channels) break;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const float result[1] = {added[channel][row][0] +
                               fmaf(values[row][channel], field.gains[channel], field.offsets[channel])};
      const int offset = sites[row].sample * field.output_stride + sites[row].cell + channel * args.target_cells;
#pragma unroll
      for (int i = 0; i < kMaxFieldOutputs; ++i) {
        store_if(sites[row].sample >= 0 && first_row + 8 * row < ends[i], field.outputs[i].data + offset, result);
      }
    }
  }
}

// The number of blocks is a multiple of the column blocks, so each keeps its columns.
template <int kWarpRows>
ATCA_DEVICE void convolve(const TabledArgs& args) {
  using namespace staged;
  constexpr int kWarpsAcross = kWarpRows / kWarpColumns;
  const StagedArgs& own = args.staged;
  const int tiles = tile_count(own.tiles);
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  const int first_row = warp / kWarpsAcross * kWarpRows;
  const int first_item = divided(blockIdx.x, own.column_blocks, 2);
  const int column_block = blockIdx.x - first_item * own.column_blocks.sides[2];
  const int column_group = column_block * kWarpsAcross + warp % kWarpsAcross;
  const Column column = own.columns[column_group * 4 + lane % 4];
  const char* rows[kWarpRows / 16];
#pragma unroll
  for (int m = 0; m < kWarpRows / 16; ++m) rows[m] = inputs_of_row(own, first_row + 16 * m + lane % 16);

#pragma unroll 1
  for (int item = first_item;; item += args.row_blocks) {
    const int first_tile = divided(item, args.parts, 2) * own.block_bricks;
    const int part_of_patch = item - divided(item, args.parts, 2) * args.parts.sides[2];
    if (first_tile >= tiles) break;
    const TabledCell* cells = args.cells + part_of_patch * (kStagedRows + own.input_cells);
    const TabledCell row = cell_in(cells, threadIdx.x);
    if (item == first_item) {
      const int weight_bytes = kWarpsAcross * own.k_tiles * sizeof(uint4) * 128;
      warm(cells + kStagedRows, own.input_cells * sizeof(TabledCell));
      warm(own.distances, own.k_tiles * sizeof(int[4]));
      warm(static_cast<const char*>(own.weights) + column_block * weight_bytes, weight_bytes);
    }
    find_origins(args, first_tile, tiles);
    __syncthreads();  // also, no warp still reads the last item's inputs or sites
    Vector bias;
    load_floats(own.bias + max(column.channel, 0), bias);
    own.planar_inputs > 0 ? convert_cells(args, cells + kStagedRows) : copy_cells(args, cells + kStagedRows);
    commit_copies();
    const Site target = targets(args)[row.origin];
    row_sites()[threadIdx.x] = {target.sample, target.cell + row.distance};
    Sums<kPackedF16, kWarpRows> sums(bias);
    sums.add_all(own, rows, column_group);

#pragma unroll 1
    for (int part = 0; part < kWarpRows / 32 && column.channel >= 0; ++part) {
      Vector values[kThreadRows] = {};
      sums.take_first(values);
      Site sites[kThreadRows];
      find_sites(first_row + 32 * part, column, sites);
      if (!args.field.outputs[0].data) {
        finish_in_halves(args, sites, column.channel, values);
        continue;
      }
      int ends[kMaxFieldOutputs];
#pragma unroll
      for (int i = 0; i < kMaxFieldOutputs; ++i) {
        const FieldOutput& output = args.field.outputs[i];
        ends[i] = output.data ? ((output.tiles ? *output.tiles : tiles) - first_tile) * cells_in(own.brick) : 0;
      }
      finish_in_field(args, sites, first_row + 32 * part + lane / 4, ends, values);
    }
  }
}

}  // namespace tabled

ATCA_KERNEL_WITH_ROOM(conv_tabled, TabledArgs, kStagedRows, 4) { tabled::convolve<32>(args); }
ATCA_KERNEL_WITH_ROOM(conv_tabled_wide, TabledArgs, kStagedRows, 3) { tabled::convolve<64>(args); }

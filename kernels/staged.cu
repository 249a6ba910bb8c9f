// Convolution of a few channels in 16 bits, from inputs that a block brings into shared memory once.
//
// A row of the product is a bundle of outputs (src/backend/bundles.rs), and a block's 128 rows are whole bricks of
// bundles. A tap is then only a distance in shared memory, the same for every row, so one loop without a barrier serves
// every kernel size, stride and dilation, and transposed layers too. The weights come through the L1 cache, already
// in the order of the fragments. Their columns are ordered so that each thread's sums are eight consecutive channels,
// and the epilogue takes them straight from the registers.

#include "moments.cuh"
#include "staging.cuh"

namespace staged {

constexpr int kWarpColumns = 4 * kVector;

// A lane's part of 32 elements of K: the weights of a warp's columns, and where the inputs of each half lie.
struct KTile {
  uint4 weights[4];
  int2 distances;

  ATCA_DEVICE KTile(const StagedArgs& args, int column_group, int index) {
    const int lane = threadIdx.x % 32;
    const uint4* first = static_cast<const uint4*>(args.weights) + (column_group * args.k_tiles + index) * 128 + lane;
#pragma unroll
    for (int i = 0; i < 4; ++i) weights[i] = first[32 * i];
    distances = reinterpret_cast<const int2*>(args.distances)[2 * index + lane / 16];
  }
};

// A warp's sums: `kRows` rows of 32 columns, as the fragments of 16x8 products.
template <Format kFormat, int kRows>
struct Sums {
  float fragments[kRows / 16][4][4];

  // Each starts from its channel's bias.
  ATCA_DEVICE Sums(const Vector& bias) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) fragments[i / 16][i / 4 % 4][i % 4] = bias[i / 4 % 4 * 2 + i % 2];
  }

  ATCA_DEVICE void add(const char* const (&rows)[kRows / 16], const KTile& tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 &low = tile.weights[2 * half], &high = tile.weights[2 * half + 1];
#pragma unroll
      for (int m = 0; m < kRows / 16; ++m) {
        uint32_t cells[4];
        load_matrices(cells, rows[m] + (half == 0 ? tile.distances.x : tile.distances.y));
        multiply_accumulate<kFormat == kPackedBf16>(fragments[m][0], cells, low.x, low.y);
        multiply_accumulate<kFormat == kPackedBf16>(fragments[m][1], cells, low.z, low.w);
        multiply_accumulate<kFormat == kPackedBf16>(fragments[m][2], cells, high.x, high.y);
        multiply_accumulate<kFormat == kPackedBf16>(fragments[m][3], cells, high.z, high.w);
      }
    }
  }

  // Gives this thread's values in the first 32 rows. The other rows move up, which frees their registers.
  ATCA_DEVICE void take_first(Vector (&values)[kThreadRows]) {
    transform(values, [&](float, int row, int i) { return fragments[row / 2][i / 2][row % 2 * 2 + i % 2]; });
#pragma unroll
    for (int i = 0; i < kRows - 32; ++i) fragments[i / 16][i / 4 % 4][i % 4] = fragments[i / 16 + 2][i / 4 % 4][i % 4];
  }
};

// The first input of a row. A spare row repeats one of the last brick.
ATCA_DEVICE const char* inputs_of_row(const StagedArgs& args, int row) {
  const Cell bundle = cell_at(args.brick, row);
  int cell = min(bundle.sample, args.block_bricks - 1);
#pragma unroll
  for (int axis = 0; axis < 3; ++axis)
    cell = cell * args.reach_of_brick.sides[axis] + bundle.at[axis] * args.step[axis];
  return input_cell(args, cell);
}

// Runs the epilogue on a thread's values in the 32 rows from `first_row` on.
ATCA_DEVICE void finish(const StagedArgs& args, int row_block, int first_row, int column_group,
                        Vector (&values)[kThreadRows]) {
  const int lane = threadIdx.x % 32;
  const int vector = column_group * 4 + lane % 4;
  const Column column = args.columns[vector];
  Site sites[kThreadRows];
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) {
    sites[i] = row_sites()[first_row + 8 * i + lane / 4];
    sites[i].cell += column.cell;
  }
  if (column.channel >= 0) run_epilogue(args.epilogue, sites, column.channel, values);
  if (!args.moments) return;
  const Moments moments = moments_of(values);
  const int chunk = (row_block * args.block_bricks * cells_in(args.brick) + first_row) / kMomentRows;
  const int vectors = cells_in(args.bundle) * vectors_in(args.epilogue.channels);
  if (lane < 4 && column.channel >= 0 && sites[0].sample >= 0) args.moments[chunk * vectors + vector] = moments;
}

// A warp takes `kWarpRows` rows and 32 columns, so a block takes `kWarpRows` columns.
template <Format kFormat, int kWarpRows>
ATCA_DEVICE void convolve(const StagedArgs& args) {
  constexpr int kWarpsAcross = kWarpRows / kWarpColumns;
  const int warp = threadIdx.x / 32;
  const int first_row = warp / kWarpsAcross * kWarpRows;
  const int row_blocks = divide_up(tile_count(args.tiles) * cells_in(args.bricks), args.block_bricks);
  const char* rows[kWarpRows / 16];
#pragma unroll
  for (int m = 0; m < kWarpRows / 16; ++m) rows[m] = inputs_of_row(args, first_row + 16 * m + threadIdx.x % 16);

#pragma unroll 1
  for (int item = blockIdx.x; item < row_blocks * args.column_blocks.sides[2]; item += gridDim.x) {
    const int row_block = divided(item, args.column_blocks, 2);
    const int column_group = (item - row_block * args.column_blocks.sides[2]) * kWarpsAcross + warp % kWarpsAcross;
    if (int(threadIdx.x) < args.block_bricks) {
      bricks()[threadIdx.x] = describe(args, cell_at(args.bricks, row_block * args.block_bricks + threadIdx.x));
    }
    __syncthreads();  // also, no warp still reads the last item's inputs or sites
    stage_inputs<kFormat>(args);
    row_sites()[threadIdx.x] = site_of_row(args, threadIdx.x);
    KTile even(args, column_group, 0);
    Vector bias;
    load_floats(args.bias + max(args.columns[column_group * 4 + threadIdx.x % 4].channel, 0), bias);
    wait_for_copies<0>();
    __syncthreads();

    // Each tile's weights are loaded while the one before it is multiplied. Both tables end in a spare tile.
    Sums<kFormat, kWarpRows> sums(bias);
#pragma unroll 1
    for (int tile = 1; tile < args.k_tiles; tile += 2) {
      const KTile odd(args, column_group, tile);
      sums.add(rows, even);
      even = KTile(args, column_group, tile + 1);
      sums.add(rows, odd);
    }
    if (args.k_tiles % 2) sums.add(rows, even);

#pragma unroll 1
    for (int part = 0; part < kWarpRows / kMomentRows; ++part) {
      Vector values[kThreadRows] = {};
      sums.take_first(values);
      finish(args, row_block, first_row + part * kMomentRows, column_group, values);
    }
  }
}

}  // namespace staged

ATCA_KERNEL_WITH_ROOM(conv_staged_f16, StagedArgs, kStagedRows, 4) { staged::convolve<kPackedF16, 32>(args); }
ATCA_KERNEL_WITH_ROOM(conv_staged_f16_wide, StagedArgs, kStagedRows, 3) { staged::convolve<kPackedF16, 64>(args); }
ATCA_KERNEL_WITH_ROOM(conv_staged_bf16, StagedArgs, kStagedRows, 4) { staged::convolve<kPackedBf16, 32>(args); }
ATCA_KERNEL_WITH_ROOM(conv_staged_bf16_wide, StagedArgs, kStagedRows, 3) { staged::convolve<kPackedBf16, 64>(args); }

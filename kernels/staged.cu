// Convolution of a few channels in 16 bits, from inputs that a block brings into shared memory once.
//
// A row of the product is a bundle of outputs (src/backend/bundles.rs), and a block's 128 rows are whole bricks of
// bundles. A tap is then only a distance in shared memory, the same for every row, so one loop without a barrier serves
// every kernel size, stride and dilation, and transposed layers too. The weights come through the L1 cache, already
// in the order of the fragments. Their columns are ordered so that each thread's sums are eight consecutive channels,
// and the epilogue takes them straight from the registers.

#include "staged.cuh"

namespace staged {

// Runs the epilogue on a thread's values in the 32 rows from `first_row` on.
ATCA_DEVICE void finish(const StagedArgs& args, int row_block, int first_row, int column_group,
                        Vector (&values)[kThreadRows]) {
  const int lane = threadIdx.x % 32;
  const int vector = column_group * 4 + lane % 4;
  const Column column = args.columns[vector];
  Site sites[kThreadRows];
  find_sites(first_row, column, sites);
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
    Vector bias;
    load_floats(args.bias + max(args.columns[column_group * 4 + threadIdx.x % 4].channel, 0), bias);
    Sums<kFormat, kWarpRows> sums(bias);
    sums.add_all(args, rows, column_group);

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

// The product of a staged convolution, on inputs that are in shared memory. staged.cu explains it.
#pragma once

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

  // Waits for the block's inputs, and adds the whole of K. Each tile's weights are loaded while the one before it is
  // multiplied, so both tables end in a spare tile.
  ATCA_DEVICE void add_all(const StagedArgs& args, const char* const (&rows)[kRows / 16], int column_group) {
    KTile even(args, column_group, 0);
    wait_for_copies<0>();
    __syncthreads();
#pragma unroll 1
    for (int tile = 1; tile < args.k_tiles; tile += 2) {
      const KTile odd(args, column_group, tile);
      add(rows, even);
      even = KTile(args, column_group, tile + 1);
      add(rows, odd);
    }
    if (args.k_tiles % 2) add(rows, even);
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

// The sites of a thread's values in the 32 rows from `first_row` on.
ATCA_DEVICE void find_sites(int first_row, Column column, Site (&sites)[kThreadRows]) {
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) {
    sites[i] = row_sites()[first_row + 8 * i + threadIdx.x % 32 / 4];
    sites[i].cell += column.cell;
  }
}

}  // namespace staged

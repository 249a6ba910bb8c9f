// The main loop of the convolution: one block's product of cells and weights, left in shared memory.
//
// It moves 64 bytes of K at a time through a cp.async pipeline. With 16-bit operands four warps multiply with
// ldmatrix and mma.sync, and load each fragment while the one before it is being multiplied. In f32 each thread
// computes the same outputs with FMAs. K is summed in one order whatever the block's shape.
#pragma once

#include "epilogue.cuh"

namespace gemm {

constexpr int kThreads = 128;
constexpr int kChunkBytes = 16;
constexpr int kRowChunks = 4;
constexpr int kRowBytes = kRowChunks * kChunkBytes;
constexpr int kRowsAtOnce = kThreads / kRowChunks;

// One operand of one stage: rows of four 16-byte chunks, swizzled so that one chunk of any eight consecutive
// rows covers all the banks.
struct Operand {
  char* data;

  ATCA_DEVICE char* at(int row, int chunk) const {
    return data + row * kRowBytes + (chunk ^ (row >> 1 & 3)) * kChunkBytes;
  }
};

// A block's shared memory: the pipeline, which the sums later replace, and then the tables of its rows.
// src/backend/cuda/blocks.rs computes the same size.
struct Layout {
  int rows, columns, stages;

  // The padding and the swap of a vector's halves on odd rows keep both stores and loads on different banks.
  ATCA_DEVICE float* sum(int row, int column) const {
    return reinterpret_cast<float*>(shared_memory()) + row * (columns + 8) + (column ^ (row & 1) * 4);
  }
  ATCA_DEVICE Site* sites() const {
    const int bytes = max(stages * (rows + columns) * kRowBytes, rows * (columns + 8) * int(sizeof(float)));
    return reinterpret_cast<Site*>(shared_memory() + bytes);
  }
  // Where a row's source cell for a tap is, or -1 for zeros. With few channels a warp reads eight rows of four taps
  // at once, so each tap permutes its runs of eight rows. Padding would cost a 128x64 block its third resident copy.
  ATCA_DEVICE int& offset(int tap, int row) const {
    return reinterpret_cast<int*>(sites() + rows)[tap * rows + (row ^ (tap & 3) * 8)];
  }
};

template <Format kFormat_, int kRows_, int kColumns_, int kWarpRows_, int kWarpColumns_, int kStages_>
struct Block {
  static constexpr Format kFormat = kFormat_;
  static constexpr int kRows = kRows_, kColumns = kColumns_, kWarpRows = kWarpRows_, kWarpColumns = kWarpColumns_;
  static constexpr int kStages = kStages_, kElementBytes = kFormat == kPackedF32 ? 4 : 2;
  static_assert(kRows / kWarpRows * (kColumns / kWarpColumns) * 32 == kThreads);
  static_assert(kWarpRows % 16 == 0 && kWarpColumns % 16 == 0 && kRows % kRowsAtOnce == 0);

  // A warp's sums, as the fragments of 16x8 products.
  using Sums = float[kWarpRows / 16][kWarpColumns / 8][4];

  static ATCA_DEVICE Layout layout() { return {kRows, kColumns, kStages}; }
  static ATCA_DEVICE Operand cells(int stage) { return {shared_memory() + stage * (kRows + kColumns) * kRowBytes}; }
  static ATCA_DEVICE Operand weights(int stage) { return {cells(stage).data + kRows * kRowBytes}; }
  static ATCA_DEVICE int after(int stage) { return stage == kStages - 1 ? 0 : stage + 1; }

  static ATCA_DEVICE int warp_row() { return threadIdx.x / 32 / (kColumns / kWarpColumns) * kWarpRows; }
  static ATCA_DEVICE int warp_column() { return threadIdx.x / 32 % (kColumns / kWarpColumns) * kWarpColumns; }
};

// The part of a convolution that a block computes at one time.
struct Item {
  int first_row, first_column, phase, split;
};

// A thread's part in filling the pipeline: one chunk of K, for every 32nd row of both operands.
template <class B>
struct Loader {
  static constexpr int kChunkElements = kChunkBytes / B::kElementBytes;

  const ConvArgs& args;
  const char* weights;               // this thread's first chunk of the next tile
  int columns;                       // that exist in this block
  int tap, channel;                  // of this thread's next chunk
  int tiles;                         // that are still to load
  int taps_a_tile, channels_a_tile;  // how far a tile of K moves those
  int stage = 0;

  ATCA_DEVICE Loader(const ConvArgs& args, Item item) : args(args), columns(padded_outputs() - item.first_column) {
    const int first_tile = item.split * args.split_tiles;
    const size_t first_row = (size_t(item.phase) * args.k_tiles + first_tile) * padded_outputs() + item.first_column;
    const int k = (first_tile * kRowChunks + threadIdx.x % kRowChunks) * kChunkElements;
    weights = static_cast<const char*>(args.weights) + first_row * kRowBytes + threadIdx.x * kChunkBytes;
    tap = k / args.band_inputs;
    channel = k % args.band_inputs;
    taps_a_tile = kRowChunks * kChunkElements / args.band_inputs;
    channels_a_tile = kRowChunks * kChunkElements % args.band_inputs;
    tiles = min(args.split_tiles, args.k_tiles - first_tile);
  }

  ATCA_DEVICE int padded_outputs() const { return vectors_in(args.epilogue.channels) * kVector; }

  // Past the last tile it copies zeros, so that the main loop has no branch.
  ATCA_DEVICE void next() {
    copy_tile();
    commit_copies();
    --tiles;
    stage = B::after(stage);
    weights += tiles > 0 ? padded_outputs() * kRowBytes : 0;
    channel += channels_a_tile;
    const bool carries = channel >= args.band_inputs;
    channel -= carries ? args.band_inputs : 0;
    tap += taps_a_tile + carries;
  }

  ATCA_DEVICE void copy_tile() const {
    const int chunk = threadIdx.x % kRowChunks, first = threadIdx.x / kRowChunks;
    const char* source = static_cast<const char*>(args.source.view.data) + channel * B::kElementBytes;
    const int last_tap = args.taps[0] * args.taps[1] * args.taps[2] - 1;
    const int* table = &B::layout().offset(min(tap, last_tap), first);
    int offsets[B::kRows / kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < B::kRows / kRowsAtOnce; ++i) offsets[i] = table[i * kRowsAtOnce];
#pragma unroll
    for (int row = 0; row < B::kColumns; row += kRowsAtOnce) {
      if (B::kColumns < kRowsAtOnce && first >= B::kColumns) break;
      const bool real = first + row < columns && tiles > 0;
      copy_async(B::weights(stage).at(first, chunk) + row * kRowBytes, real ? weights + row * kRowBytes : args.weights,
                 real);
    }
#pragma unroll
    for (int i = 0; i < B::kRows / kRowsAtOnce; ++i) {
      copy_async(B::cells(stage).at(first, chunk) + i * kRowsAtOnce * kRowBytes,
                 source + size_t(uint32_t(max(offsets[i], 0))) * B::kElementBytes,
                 offsets[i] >= 0 && tap <= last_tap && tiles > 0);
    }
  }
};

// A warp's operands for 16 elements of K.
template <class B>
struct Fragments {
  uint32_t a[B::kWarpRows / 16][4], b[B::kWarpColumns / 16][4];

  ATCA_DEVICE void load(int stage, int chunk) {
    const int lane = threadIdx.x % 32;
    const char* cells = B::cells(stage).at(B::warp_row() + lane % 16, chunk + lane / 16);
    const char* weights = B::weights(stage).at(B::warp_column() + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2);
#pragma unroll
    for (int m = 0; m < B::kWarpRows / 16; ++m) load_matrices(a[m], cells + 16 * m * kRowBytes);
#pragma unroll
    for (int n = 0; n < B::kWarpColumns / 16; ++n) load_matrices(b[n], weights + 16 * n * kRowBytes);
  }

  ATCA_DEVICE void multiply(typename B::Sums& sums) const {
#pragma unroll
    for (int m = 0; m < B::kWarpRows / 16; ++m) {
#pragma unroll
      for (int n = 0; n < B::kWarpColumns / 8; ++n) {
        multiply_accumulate<B::kFormat == kPackedBf16>(sums[m][n], a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
      }
    }
  }
};

// Past this, the oldest tile in flight is whole, and no warp still reads the tile before it.
template <class B>
ATCA_DEVICE void await_tile() {
  wait_for_copies<B::kStages - 2>();
  __syncthreads();
}

template <class B>
ATCA_DEVICE void multiply_on_tensor_cores(Loader<B>& loader, int tiles, typename B::Sums& sums) {
  Fragments<B> first, second;
  first.load(0, 0);
#pragma unroll 1
  for (int stage = 0; tiles > 0; --tiles) {
    second.load(stage, 2);
    first.multiply(sums);
    loader.next();
    await_tile<B>();
    stage = B::after(stage);
    first.load(stage, 0);
    second.multiply(sums);
  }
}

template <class B>
ATCA_DEVICE void multiply_floats(Loader<B>& loader, int tiles, typename B::Sums& sums) {
  const int row = B::warp_row() + threadIdx.x % 32 / 4, column = B::warp_column() + threadIdx.x % 4 * 2;
#pragma unroll 1
  for (int stage = 0; tiles > 0; --tiles, stage = B::after(stage)) {
    loader.next();
#pragma unroll
    for (int chunk = 0; chunk < kRowChunks; ++chunk) {
      float4 a[B::kWarpRows / 8];
#pragma unroll
      for (int i = 0; i < B::kWarpRows / 8; ++i) {
        a[i] = *reinterpret_cast<const float4*>(B::cells(stage).at(row + 8 * i, chunk));
      }
#pragma unroll
      for (int j = 0; j < B::kWarpColumns / 4; ++j) {
        const float4 b = *reinterpret_cast<const float4*>(B::weights(stage).at(column + j / 2 * 8 + j % 2, chunk));
#pragma unroll
        for (int i = 0; i < B::kWarpRows / 8; ++i) {
          float& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
          sum = fmaf(a[i].w, b.w, fmaf(a[i].z, b.z, fmaf(a[i].y, b.y, fmaf(a[i].x, b.x, sum))));
        }
      }
    }
    await_tile<B>();
  }
}

// Needs the table of offsets. The sums can be read after the next barrier.
template <class B>
ATCA_DEVICE void multiply(const ConvArgs& args, Item item) {
  Loader<B> loader(args, item);
  const int tiles = loader.tiles;
#pragma unroll 1
  for (int stage = 0; stage < B::kStages - 1; ++stage) loader.next();
  await_tile<B>();
  typename B::Sums sums = {};
  if constexpr (B::kFormat == kPackedF32) {
    multiply_floats<B>(loader, tiles, sums);
  } else {
    multiply_on_tensor_cores<B>(loader, tiles, sums);
  }
  wait_for_copies<0>();
  __syncthreads();  // the sums replace the pipeline

  const int row = B::warp_row() + threadIdx.x % 32 / 4, column = B::warp_column() + threadIdx.x % 4 * 2;
  float* first = B::layout().sum(row, column);
#pragma unroll
  for (int i = 0; i < B::kWarpRows / 8; ++i) {
#pragma unroll
    for (int n = 0; n < B::kWarpColumns / 8; ++n) {
      *reinterpret_cast<float2*>(first + 8 * i * (B::kColumns + 8) + 8 * n) =
          make_float2(sums[i / 2][n][i % 2 * 2], sums[i / 2][n][i % 2 * 2 + 1]);
    }
  }
}

}  // namespace gemm

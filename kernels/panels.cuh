// Products of tiles in shared memory, for the spectral layer and attention. Each of four warps has 16 rows.
//
// A warp's sums are the fragments of 16x8 blocks: lane 4g + t holds columns 2t and 2t + 1 of rows g and g + 8.
// 16-bit operands go through the tensor cores. In f32 each thread computes the same outputs with FMAs.
#pragma once

#include "gemm.cuh"
#include "sums.cuh"

namespace panels {

using gemm::kThreads;

ATCA_DEVICE int lane() { return threadIdx.x % 32; }
ATCA_DEVICE int warp_row() { return threadIdx.x / 32 * 16; }

// A matrix, cut into swizzled panels that are 64 bytes wide.
template <Format kFormat_, int kRows, int kColumns_>
struct Tile {
  static constexpr Format kFormat = kFormat_;
  static constexpr int kColumns = kColumns_, kElementBytes = kFormat == kPackedF32 ? 4 : 2;
  static constexpr int kChunk = gemm::kChunkBytes / kElementBytes, kPanel = gemm::kRowChunks * kChunk;
  static constexpr int kBytes = kRows * kColumns * kElementBytes;
  static_assert(kRows % gemm::kRowsAtOnce == 0 && kColumns % kPanel == 0);

  char* data;

  ATCA_DEVICE char* at(int row, int column) const {
    const gemm::Operand panel = {data + column / kPanel * kRows * gemm::kRowBytes};
    return panel.at(row, column % kPanel / kChunk) + column % kChunk * kElementBytes;
  }

  ATCA_DEVICE float value(int row, int column) const { return *reinterpret_cast<const float*>(at(row, column)); }

  // Starts the copies of the panels that hold the first `columns`. `offset` gives the element of `source` at which a
  // row's chunk begins, or -1 for zeros.
  template <class Offset>
  ATCA_DEVICE void fill(const void* source, int columns, Offset offset) const {
#pragma unroll
    for (int first = 0; first < kColumns; first += kPanel) {
      if (first >= columns) break;
#pragma unroll
      for (int top = 0; top < kRows; top += gemm::kRowsAtOnce) {
        const int row = top + threadIdx.x / gemm::kRowChunks, column = first + threadIdx.x % gemm::kRowChunks * kChunk;
        const int element = offset(row, column);
        copy_async(at(row, column), static_cast<const char*>(source) + size_t(max(element, 0)) * kElementBytes,
                   element >= 0);
      }
    }
  }
};

// Adds 16 elements of K, from `k` on, to the first `columns` columns.
template <bool kByDepth, class Right, int kBlocks>
ATCA_DEVICE void add_halves(float (&sums)[kBlocks][4], const uint32_t (&a)[4], Right right, int k, int columns) {
#pragma unroll
  for (int n = 0; n < kBlocks; n += 2) {
    if (8 * n >= columns) break;
    uint32_t b[4];
    if constexpr (kByDepth) {
      load_transposed(b, right.at(k + lane() % 16, 8 * n + lane() / 16 * 8));
    } else {
      load_matrices(b, right.at(8 * n + lane() / 16 * 8 + lane() % 8, k + lane() / 8 % 2 * 8));
    }
    multiply_accumulate<Right::kFormat == kPackedBf16>(sums[n], a, b[0], b[1]);
    multiply_accumulate<Right::kFormat == kPackedBf16>(sums[n + 1], a, b[2], b[3]);
  }
}

// Adds element `k`, whose values in the thread's two rows are given.
template <bool kByDepth, class Right, int kBlocks>
ATCA_DEVICE void add_floats(float (&sums)[kBlocks][4], float upper, float lower, Right right, int k, int columns) {
#pragma unroll
  for (int i = 0; i < 2 * kBlocks; ++i) {
    if (i / 2 * 8 >= columns) break;
    const int column = i / 2 * 8 + lane() % 4 * 2 + i % 2;
    const float factor = kByDepth ? right.value(k, column) : right.value(column, k);
    sums[i / 2][i % 2] = fmaf(upper, factor, sums[i / 2][i % 2]);
    sums[i / 2][i % 2 + 2] = fmaf(lower, factor, sums[i / 2][i % 2 + 2]);
  }
}

// sums += left * right, where `right` is stored as [k][column] if `kByDepth`, and else as [column][k].
// Both hold zeros from `depth` to the next multiple of 16.
template <bool kByDepth, class Left, class Right, int kBlocks>
ATCA_DEVICE void multiply(float (&sums)[kBlocks][4], Left left, Right right, int depth, int columns) {
  if constexpr (Left::kFormat == kPackedF32) {
    const int row = warp_row() + lane() / 4;
#pragma unroll 2
    for (int k = 0; k < depth; ++k)
      add_floats<kByDepth>(sums, left.value(row, k), left.value(row + 8, k), right, k, columns);
  } else {
#pragma unroll
    for (int k = 0; k < Left::kColumns; k += 16) {
      if (k >= depth) break;
      uint32_t a[4];
      load_matrices(a, left.at(warp_row() + lane() % 16, k + lane() / 16 * 8));
      add_halves<kByDepth>(sums, a, right, k, columns);
    }
  }
}

// The same, where `left` is all the sums of an earlier product and `right` is [k][column].
template <class Right, int kBlocks, int kHeld>
ATCA_DEVICE void multiply_held(float (&sums)[kBlocks][4], const float (&left)[kHeld][4], Right right, int columns) {
#pragma unroll
  for (int n = 0; n < kHeld; n += Right::kFormat == kPackedF32 ? 1 : 2) {
    if constexpr (Right::kFormat == kPackedF32) {
#pragma unroll 1
      for (int k = 0; k < 8; ++k) {
        const int distance = lane() % 4 ^ k / 2;
        const float upper = exchange(k % 2 ? left[n][1] : left[n][0], distance);
        const float lower = exchange(k % 2 ? left[n][3] : left[n][2], distance);
        add_floats<true>(sums, upper, lower, right, 8 * n + k, columns);
      }
    } else {
      uint32_t a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float low = left[n + i / 2][i % 2 * 2], high = left[n + i / 2][i % 2 * 2 + 1];
        a[i] = Right::kFormat == kPackedF16 ? pack_halves(low, high) : pack_bf16(low, high);
      }
      add_halves<true>(sums, a, right, 8 * n, columns);
    }
  }
}

// Transposes four blocks, from `kFirst` on, among each four lanes. Lane 4g + t ends with all of block t in rows g
// and g + 8, which is what an epilogue takes.
template <int kFirst, int kBlocks>
ATCA_DEVICE void gather(float (&sums)[kBlocks][4], Vector (&values)[2]) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool high = lane() & bit;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i / 4 & bit) continue;
      float &first = sums[kFirst + i / 4][i % 4], &second = sums[kFirst + (i / 4 | bit)][i % 4];
      const float taken = exchange(high ? first : second, bit);
      first = high ? taken : first;
      second = high ? second : taken;
    }
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) values[i % 4 / 2][i / 4 * 2 + i % 2] = sums[kFirst + i / 4][i % 4];
}

}  // namespace panels

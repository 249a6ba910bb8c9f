// A convolution that one warp runs down 16 columns of cells, with its weights in registers.
//
// The input is in shared memory, in planes of eight channels with 16 bytes to a cell. A row of it is loaded once, and
// feeds one sum for each row of taps. The sums roll on by one tap with each row, so the last one is then complete.
// K runs over the column taps and then the planes. A chunk is eight elements of it, and a step is two chunks.
#pragma once

#include "halves.cuh"

constexpr int kCellBytes = 16;

// A tile is eight outputs. With `kIsTransposed`, the first half of the tiles lack the last column tap, and the second
// half the first.
template <int kRowTaps, int kColumnTaps, int kPlanes, int kTiles, bool kHasBias = true, bool kIsTransposed = false>
struct RollingLayer {
  static constexpr int kChunks = kColumnTaps * kPlanes;
  static constexpr int kSteps = (kChunks + 1) / 2;
  using Sums = float[kTiles][4];

  uint32_t weights[kRowTaps][kSteps][kTiles][2];
  Sums bias;
  Sums sums[kRowTaps];

  // The table is [group][fragment][lane]: a fragment for each row tap, step and tile, and then two for each tile's
  // bias.
  ATCA_DEVICE RollingLayer(const void* table, int group) {
    constexpr int kProducts = kRowTaps * kSteps * kTiles;
    const uint2* own = static_cast<const uint2*>(table) + group * (kProducts + 2 * kTiles) * 32 + threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      const uint2 fragment = own[32 * i];
      weights[i / kTiles / kSteps][i / kTiles % kSteps][i % kTiles][0] = fragment.x;
      weights[i / kTiles / kSteps][i / kTiles % kSteps][i % kTiles][1] = fragment.y;
    }
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const uint2 pair = kHasBias ? own[32 * (kProducts + i)] : make_uint2(0, 0);
      bias[i / 2][i % 2 * 2] = __uint_as_float(pair.x);
      bias[i / 2][i % 2 * 2 + 1] = __uint_as_float(pair.y);
    }
#pragma unroll
    for (int i = 0; i < kRowTaps * kTiles * 4; ++i) sums[i / 4 / kTiles][i / 4 % kTiles][i % 4] = 0;
  }

  // How far this lane's part of a step lies from its first tap. A spare chunk repeats the last, with zero weights.
  template <int kPlaneBytes>
  static ATCA_DEVICE int distance(int step) {
    const auto of_chunk = [](int chunk) { return chunk / kPlanes * kCellBytes + chunk % kPlanes * kPlaneBytes; };
    const int low = of_chunk(2 * step);
    const int high = of_chunk(2 * step + 1 < kChunks ? 2 * step + 1 : 2 * step);
    return low + threadIdx.x / 16 % 2 * (high - low);
  }

  static ATCA_DEVICE bool has_taps(int step, int tile) {
    if (!kIsTransposed) return true;
    return tile < kTiles / 2 ? step < kPlanes : 2 * step + 1 >= kPlanes;
  }

  template <int kPlaneBytes>
  ATCA_DEVICE void feed(int first_tap) {
#pragma unroll
    for (int i = kRowTaps * kTiles * 4 - 1; i >= 0; --i) {
      const int tap = i / 4 / kTiles;
      const int tile = i / 4 % kTiles;
      sums[tap][tile][i % 4] = tap == 0 ? bias[tile][i % 4] : sums[max(tap - 1, 0)][tile][i % 4];
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t inputs[4];
      load_matrices(inputs, shared_memory() + first_tap + distance<kPlaneBytes>(step));
#pragma unroll
      for (int i = kRowTaps * kTiles - 1; i >= 0; --i) {
        const uint32_t (&fragment)[2] = weights[i / kTiles][step][i % kTiles];
        if (has_taps(step, i % kTiles))
          multiply_accumulate<false>(sums[i / kTiles][i % kTiles], inputs, fragment[0], fragment[1]);
      }
    }
  }

  // Feeds `kRows` rows, of which this lane reads the first at `first_tap`, and gives `finish` the sums that each one
  // completes. It does so a row late, so that the work of `finish` overlaps the next row's products.
  template <int kRows, int kPlaneBytes, class Finish>
  ATCA_DEVICE void roll(int first_tap, Finish finish) {
    Sums complete;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      feed<kPlaneBytes>(first_tap + row * kPlanes * kPlaneBytes);
      if (row > 0) finish(row - 1, complete);
#pragma unroll
      for (int i = 0; i < kTiles * 4; ++i) complete[i / 4][i % 4] = sums[kRowTaps - 1][i / 4][i % 4];
    }
    finish(kRows - 1, complete);
  }
};

// What the attention kernels share: tiles of 64 tokens, a running softmax (Dao et al., 2022), and its last step.
//
// A warp has 16 queries. Their scores never leave its registers.
#pragma once

#include "panels.cuh"

namespace attention {

constexpr int kSide = kAttentionSide, kBlocks = kSide / 8;
using Sums = float[kBlocks][4];

// For a thread's two queries. Its totals cover only its own columns.
struct Softmax {
  float greatest[2] = {-INFINITY, -INFINITY}, total[2] = {};

  // Turns scores into weights, and rescales what earlier keys gave to the first `columns` of the sums.
  ATCA_DEVICE void weigh(Sums& scores, float scale, Sums& sums, int columns) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float most = greatest[row];
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) most = fmaxf(most, scores[i / 2][2 * row + i % 2]);
      most = fmaxf(most, exchange(most, 1));
      most = fmaxf(most, exchange(most, 2));
      const float kept = quick_exp2((greatest[row] - most) * scale);
      greatest[row] = most;
      total[row] *= kept;
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        float& score = scores[i / 2][2 * row + i % 2];
        score = quick_exp2((score - most) * scale);
        total[row] += score;
        if (i / 2 * 8 < columns) sums[i / 2][2 * row + i % 2] *= kept;
      }
    }
  }
};

// Gives no weight to any but the first `keys` keys.
ATCA_DEVICE void hide_spare_keys(Sums& scores, int keys) {
#pragma unroll
  for (int i = 0; i < 4 * kBlocks; ++i) {
    if (i / 4 * 8 + panels::lane() % 4 * 2 + i % 2 >= keys) scores[i / 4][i % 4] = -INFINITY;
  }
}

// Shared memory holds the queries, and then keys and values in turn.
template <Format kFormat>
ATCA_DEVICE auto tile(int index) {
  using Tile = panels::Tile<kFormat, kSide, kSide>;
  return Tile{shared_memory() + index * Tile::kBytes};
}

// The first of a thread's two queries in its block. The other is eight further on.
ATCA_DEVICE int own_query() { return panels::warp_row() + panels::lane() / 4; }

// Divides `columns` of the sums by the weights' totals, and gives them to the epilogue as channels from `channel` on.
ATCA_DEVICE void finish(const Epilogue& epilogue, const Site (&sites)[2], int channel, int columns,
                        const Softmax& softmax, Sums& sums) {
  const float shares[2] = {1 / team_sum(softmax.total[0], 4), 1 / team_sum(softmax.total[1], 4)};
#pragma unroll 1
  for (int first = 0; first < columns; first += 4 * kVector) {
    Vector values[2];
    first == 0 ? panels::gather<0>(sums, values) : panels::gather<4>(sums, values);
    transform(values, [&](float value, int row, int) { return value * shares[row]; });
    const int column = first + panels::lane() % 4 * kVector;
    if (column < columns) run_epilogue(epilogue, sites, channel + column, values);
  }
}

}  // namespace attention

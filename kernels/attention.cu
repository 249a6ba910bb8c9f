// Self-attention among a sample's cells, with a running softmax (Dao et al., 2022). The scores never leave registers.
//
// The source is channels-last: the queries of every head, then the keys, then the values. A block takes 64 queries of
// one head, and a warp 16 of those. Keys and values arrive 64 at a time, the next while this lot is in use. Wide heads
// are bound by the tensor cores, and narrow ones by the exponentials.

#include "panels.cuh"

namespace attention {

constexpr int kSide = kAttentionSide, kBlocks = kSide / 8;
using Sums = float[kBlocks][4];

// For a thread's two queries. Its totals cover only its own columns.
struct Softmax {
  float greatest[2] = {-INFINITY, -INFINITY}, total[2] = {};

  // Turns the scores of the first `keys` keys into weights, and rescales what earlier keys gave.
  ATCA_DEVICE void weigh(Sums& scores, int keys, float scale, Sums& sums) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float most = greatest[row];
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        float& score = scores[i / 2][2 * row + i % 2];
        score = i / 2 * 8 + panels::lane() % 4 * 2 + i % 2 < keys ? score * scale : -INFINITY;
        most = fmaxf(most, score);
      }
      most = fmaxf(most, exchange(most, 1));
      most = fmaxf(most, exchange(most, 2));
      const float kept = expf(greatest[row] - most);
      greatest[row] = most;
      total[row] *= kept;
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        float& score = scores[i / 2][2 * row + i % 2];
        score = expf(score - most);
        total[row] += score;
        sums[i / 2][2 * row + i % 2] *= kept;
      }
    }
  }
};

template <Format kFormat>
ATCA_DEVICE void attend(const AttentionArgs& args) {
  using Tile = panels::Tile<kFormat, kSide, kSide>;
  const int tokens = tile_area(args.tiles), channels = args.epilogue.channels, width = channels / args.heads;
  const int down = divide_up(tokens, kSide);
  // Shared memory: the queries, and twice the keys and the values.
  const auto tile = [](int part, int first) {
    return Tile{shared_memory() + (part == 0 ? 0 : part + first / kSide % 2 * 2) * Tile::kBytes};
  };

  for (int index = blockIdx.x; index < tile_count(args.tiles) * args.heads * down; index += gridDim.x) {
    const int sample = sample_of(args.tiles, index / down / args.heads), start = index / down % args.heads * width;
    const int first_query = index % down * kSide;
    const auto fill = [&](int part, int first) {
      tile(part, first).fill(args.source.data, divide_up(width, 16) * 16, [&](int row, int column) {
        const bool real = first + row < tokens && column < width;
        return real ? offset_of(args.source, {sample, first + row}, part * channels + start + column) : -1;
      });
    };
    fill(0, first_query);
    Sums sums = {};
    Softmax softmax;
#pragma unroll 1
    for (int first = -kSide; first < tokens; first += kSide) {
      if (first + kSide < tokens) fill(1, first + kSide), fill(2, first + kSide);
      commit_copies();
      if (first < 0) continue;
      wait_for_copies<1>();
      __syncthreads();
      Sums scores = {};
      panels::multiply<false>(scores, tile(0, 0), tile(1, first), width, tokens - first);
      softmax.weigh(scores, tokens - first, args.scale, sums);
      panels::multiply_held(sums, scores, tile(2, first), tokens - first, width);
      __syncthreads();
    }
    wait_for_copies<0>();

    const int query = first_query + panels::warp_row() + panels::lane() / 4;
    const Site sites[2] = {{query < tokens ? sample : -1, query}, {query + 8 < tokens ? sample : -1, query + 8}};
    const float shares[2] = {1 / team_sum(softmax.total[0], 4), 1 / team_sum(softmax.total[1], 4)};
#pragma unroll 1
    for (int first = 0; first < width; first += 4 * kVector) {
      Vector values[2];
      first == 0 ? panels::gather<0>(sums, values) : panels::gather<4>(sums, values);
      transform(values, [&](float value, int row, int) { return value * shares[row]; });
      const int column = first + panels::lane() % 4 * kVector;
      if (column < width) run_epilogue(args.epilogue, sites, start + column, values);
    }
  }
}

}  // namespace attention

ATCA_KERNEL(attention_f16, AttentionArgs, panels::kThreads) { attention::attend<kPackedF16>(args); }
ATCA_KERNEL(attention_bf16, AttentionArgs, panels::kThreads) { attention::attend<kPackedBf16>(args); }
ATCA_KERNEL(attention_f32, AttentionArgs, panels::kThreads) { attention::attend<kPackedF32>(args); }

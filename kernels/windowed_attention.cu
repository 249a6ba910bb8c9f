// Attention within windows, with a bias, for heads of any width. A line of cells is a window too, and so is a sample.
//
// The sources are laid out as for `attention.cu`, and tables say which cells a window holds, so nothing is gathered
// beforehand. A block takes 64 queries of one window, and computes up to 64 channels of one head. A wider head has a
// block for each such part, and each of those finds the scores anew. A window has few lots of keys, so a block does not
// load ahead: it needs little shared memory, and other blocks compute while it waits. Small windows are bound by
// memory.

#include "softmax.cuh"

namespace attention {

// The tokens of one window.
struct Window {
  int sample, corner;
  const int* offsets;

  ATCA_DEVICE int cell(int token) const { return corner + offsets[token]; }

  // Starts the copy of `columns` channels from `channel` on, in 64 of the window's `tokens` from `first` on.
  template <class Tile>
  ATCA_DEVICE void fill(Tile tile, const View& source, int first, int tokens, int channel, int columns) const {
    tile.fill(source.data, columns, [&](int row, int column) {
      const bool exists = row < tokens - first && column < columns;
      return exists ? offset_of(source, {sample, cell(first + row)}, channel + column) : -1;
    });
  }
};

// Adds a [key][query] table to the scores of the keys from `first` on.
ATCA_DEVICE void add_bias(Sums& scores, const float* table, int tokens, int first, int query) {
#pragma unroll
  for (int i = 0; i < 4 * kBlocks; ++i) {
    const int key = first + i / 4 * 8 + panels::lane() % 4 * 2 + i % 2;
    const int row = query + i % 4 / 2 * 8;
    if (key < tokens && row < tokens) scores[i / 4][i % 4] += table[key * tokens + row];
  }
}

template <Format kFormat>
ATCA_DEVICE void attend_in_windows(const WindowedArgs& windowed) {
  const AttentionArgs& args = windowed.attention;
  const int width = args.epilogue.channels / windowed.heads;
  const int parts = (width + kSide - 1) / kSide;
  for (int index = blockIdx.x; index < tile_count(args.tiles) * cells_in(args.items); index += gridDim.x) {
    const Cell place = cell_at(args.items, index);
    const Window window = {sample_of(args.tiles, place.sample), windowed.corners[place.at[0]], windowed.offsets};
    const int head = place.at[1] / parts;
    const int part_start = place.at[1] % parts * kSide;
    const int channel = head * width + part_start;
    const int columns = min(kSide, width - part_start);
    const int first_query = place.at[2] * kSide;
    const int query = first_query + own_query();
    const int table = windowed.kinds[place.at[0]] * windowed.heads + head;

    Sums sums = {};
    Softmax softmax;
#pragma unroll 1
    for (int first = 0; first < args.keys; first += kSide) {
      Sums scores = {};
#pragma unroll 1
      for (int done = 0; done < width; done += kSide) {
        const int start = head * width + done;
        const int depth = min(kSide, width - done);
        __syncthreads();  // no warp still reads the tiles
        if (first == 0 || parts > 1) {
          window.fill(tile<kFormat>(0), args.queries, first_query, windowed.queries, start, depth);
        }
        window.fill(tile<kFormat>(1), args.context, first, args.keys, args.key_channel + start, depth);
        if (done == 0) {
          window.fill(tile<kFormat>(2), args.context, first, args.keys, args.value_channel + channel, columns);
        }
        commit_copies();
        wait_for_copies<0>();
        __syncthreads();
        panels::multiply<false>(scores, tile<kFormat>(0), tile<kFormat>(1), depth, kSide);
      }
      if (windowed.bias) add_bias(scores, windowed.bias + table * args.keys * args.keys, args.keys, first, query);
      if (args.keys - first < kSide) hide_spare_keys(scores, args.keys - first);
      softmax.weigh(scores, args.scale, sums, columns);
      panels::multiply_held(sums, scores, tile<kFormat>(2), columns);
    }

    const auto site = [&](int token) {
      return token < windowed.queries ? Site{window.sample, window.cell(token)} : Site{-1, 0};
    };
    const Site sites[2] = {site(query), site(query + 8)};
    finish(args.epilogue, sites, channel, columns, softmax, sums);
  }
}

}  // namespace attention

ATCA_KERNEL(windowed_attention_f16, WindowedArgs, panels::kThreads) { attention::attend_in_windows<kPackedF16>(args); }
ATCA_KERNEL(windowed_attention_bf16, WindowedArgs, panels::kThreads) {
  attention::attend_in_windows<kPackedBf16>(args);
}
ATCA_KERNEL(windowed_attention_f32, WindowedArgs, panels::kThreads) { attention::attend_in_windows<kPackedF32>(args); }

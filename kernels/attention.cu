// Attention among all of a sample's cells, for heads of up to 64 channels and no bias.
//
// Both sources are channels-last. One has the queries of every head, and the context has the keys and then the values,
// on cells of its own. In self-attention they are one tensor. A block takes 64 queries of one head, and a warp 16 of
// those. Keys and values arrive 64 at a time, the next while this lot is in use. Wide heads are bound by the tensor
// cores, and narrow ones by the exponentials.

#include "softmax.cuh"

namespace attention {

// The queries of one head that a block takes at a time.
struct Item {
  int sample, first_query;
  int first_channel, width;  // of the head
};

// Starts the copy of a head's channels from `channel` on, in 64 of the source's `cells` from `first` on.
template <class Tile>
ATCA_DEVICE void fill(Tile tile, const View& source, Item item, int first, int cells, int channel, int columns) {
  const int corner = offset_of(source, {item.sample, first}, channel + item.first_channel);
  tile.fill(source.data, columns, [&](int row, int column) {
    return row < cells - first && column < item.width ? corner + row * source.cell_stride + column : -1;
  });
}

// Sums the weighted values. `columns` is at least the head's width, and a constant leaves the products no branches.
template <Format kFormat>
ATCA_DEVICE void walk_keys(const AttentionArgs& args, Item item, int columns, Softmax& softmax, Sums& sums) {
  const auto fill_stage = [&](int first) {
    const int stage = 1 + first / kSide % 2 * 2;
    fill(tile<kFormat>(stage), args.context, item, first, args.keys, args.key_channel, columns);
    fill(tile<kFormat>(stage + 1), args.context, item, first, args.keys, args.value_channel, columns);
    commit_copies();
  };
  __syncthreads();  // no warp still reads the last item's tiles
  fill(tile<kFormat>(0), args.queries, item, item.first_query, tile_area(args.tiles), 0, columns);
  fill_stage(0);
#pragma unroll 1
  for (int first = 0; first < args.keys; first += kSide) {
    // Past this, these keys are whole, and no warp still reads those whose place the next ones take.
    wait_for_copies<0>();
    __syncthreads();
    const int left = args.keys - first;
    if (left > kSide) fill_stage(first + kSide);
    const int stage = 1 + first / kSide % 2 * 2;
    Sums scores = {};
    panels::multiply<false>(scores, tile<kFormat>(0), tile<kFormat>(stage), columns, kSide);
    if (left < kSide) hide_spare_keys(scores, left);
    softmax.weigh(scores, args.scale, sums, columns);
    panels::multiply_held(sums, scores, tile<kFormat>(stage + 1), columns);
  }
}

template <Format kFormat>
ATCA_DEVICE void attend(const AttentionArgs& args) {
  const int tokens = tile_area(args.tiles);
  const int width = args.epilogue.channels / args.items.sides[1];
  for (int index = blockIdx.x; index < tile_count(args.tiles) * cells_in(args.items); index += gridDim.x) {
    const Cell place = cell_at(args.items, index);
    const Item item = {sample_of(args.tiles, place.sample), place.at[2] * kSide, place.at[1] * width, width};
    Sums sums = {};
    Softmax softmax;
    if constexpr (kFormat == kPackedF32) {
      walk_keys<kFormat>(args, item, width, softmax, sums);
    } else if (width <= kSide / 2) {
      walk_keys<kFormat>(args, item, kSide / 2, softmax, sums);
    } else {
      walk_keys<kFormat>(args, item, kSide, softmax, sums);
    }

    const int sample = item.sample;
    const int query = item.first_query + own_query();
    const Site sites[2] = {{query < tokens ? sample : -1, query}, {query + 8 < tokens ? sample : -1, query + 8}};
    finish(args.epilogue, sites, item.first_channel, width, softmax, sums);
  }
}

}  // namespace attention

ATCA_KERNEL(attention_f16, AttentionArgs, panels::kThreads) { attention::attend<kPackedF16>(args); }
ATCA_KERNEL(attention_bf16, AttentionArgs, panels::kThreads) { attention::attend<kPackedBf16>(args); }
ATCA_KERNEL(attention_f32, AttentionArgs, panels::kThreads) { attention::attend<kPackedF32>(args); }

// Every stage of a spectral layer: a batch of sums of two small products, on tensor cores.
//
// src/compile/program/spectral.rs has the layouts. A transform is its matrix times the source, whose rows are the
// points of the axis. In the last one, the second product is the cells times the bypass, and the epilogue applies the
// bias and the activation. The mixing is one batch for each mode: its rows are the samples, and the two products are
// those of their real and their imaginary parts.
//
// A block makes 64 rows by 32 columns at a time, from a cp.async pipeline of 32 elements of K. Few modes are kept, so
// the first and the last transform are bound by moving the field, and the mixing by reading its weights.

#include "panels.cuh"

namespace spectral {

struct Item {
  int tile, batch, first_row, first_column;
  int rows, columns;  // that are left from there on
};

ATCA_DEVICE int sample_in(const ProductArgs& args, Item item, int row) {
  return sample_of(args.tiles, args.rows ? item.tile : item.first_row + row);
}

template <Format kFormat>
struct Stage {
  using Left = panels::Tile<kFormat, kProductRows, kProductDepth>;
  using Right = panels::Tile<kFormat, kProductDepth, kProductColumns>;

  Left left;
  Right right;
  int term, first, depth;  // `depth` elements of that term's K, from `first` on

  // The `index`-th tile of K, over both terms.
  ATCA_DEVICE Stage(const ProductArgs& args, int index) {
    left.data = shared_memory() + index % kProductStages * (Left::kBytes + Right::kBytes);
    right.data = left.data + Left::kBytes;
    const int first_tiles = divide_up(args.terms[0].depth, kProductDepth);
    term = index >= first_tiles;
    first = (index - term * first_tiles) * kProductDepth;
    depth = min(args.terms[term].depth - first, kProductDepth);
  }

  // Every call commits a group, if only an empty one, so that the count of groups in flight is constant.
  ATCA_DEVICE void fill(const ProductArgs& args, Item item) const {
    if (depth > 0) {
      const auto start = [&](const Factor& factor, int row) {
        return sample_in(args, item, row) * factor.sample_stride + item.batch * factor.batch_stride;
      };
      const Factor &a = args.terms[term].left, &b = args.terms[term].right;
      left.fill(a.data, depth, [&](int row, int k) {
        return row < item.rows && k < depth ? start(a, row) + (item.first_row + row) * a.row_stride + first + k : -1;
      });
      const int corner = start(b, 0) + first * b.row_stride + item.first_column;
      right.fill(b.data, item.columns, [&](int k, int column) {
        return k < depth && column < item.columns ? corner + k * b.row_stride + column : -1;
      });
    }
    commit_copies();
  }
};

ATCA_DEVICE void finish(const ProductArgs& args, Item item, float (&sums)[4][4]) {
  Vector values[2];
  panels::gather<0>(sums, values);
  const int within = panels::lane() % 4 * kVector, pitch = vectors_in(args.epilogue.channels) * kVector;
  if (within >= item.columns) return;
  const int column = item.first_column + within,
            cell = item.batch * args.batch_cells + column / pitch * args.group_cells;
  Site sites[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = panels::warp_row() + panels::lane() / 4 + 8 * i;
    sites[i] = {row < item.rows ? sample_in(args, item, row) : -1, cell + (item.first_row + row) * args.row_cells};
  }
  run_epilogue(args.epilogue, sites, column % pitch, values);
}

template <Format kFormat>
ATCA_DEVICE void product(const ProductArgs& args) {
  const int listed = tile_count(args.tiles), rows = args.rows ? args.rows : listed;
  const int columns = args.groups * vectors_in(args.epilogue.channels) * kVector;
  const int down = divide_up(rows, kProductRows), across = divide_up(columns, kProductColumns);
  const int k_tiles = divide_up(args.terms[0].depth, kProductDepth) + divide_up(args.terms[1].depth, kProductDepth);

  for (int index = blockIdx.x; index < (args.rows ? listed : 1) * args.batches * down * across; index += gridDim.x) {
    const int line = index / across, plane = line / down;
    const int first_row = line % down * kProductRows, first_column = index % across * kProductColumns;
    const Item item = {plane / args.batches, plane % args.batches, first_row,
                       first_column,         rows - first_row,     columns - first_column};
    const bool has_rows = panels::warp_row() < item.rows;
    float sums[kProductColumns / 8][4] = {};
#pragma unroll 1
    for (int k = 1 - kProductStages; k < k_tiles; ++k) {
      // Past this, tile k is whole, and no warp still reads the one whose place the next fill takes.
      wait_for_copies<kProductStages - 2>();
      __syncthreads();
      Stage<kFormat>(args, k + kProductStages - 1).fill(args, item);
      if (k < 0 || !has_rows) continue;
      const Stage<kFormat> stage(args, k);
      panels::multiply<true>(sums, stage.left, stage.right, stage.depth, item.columns);
    }
    wait_for_copies<0>();
    if (has_rows) finish(args, item, sums);
  }
}

}  // namespace spectral

ATCA_KERNEL(product_f16, ProductArgs, panels::kThreads) { spectral::product<kPackedF16>(args); }
ATCA_KERNEL(product_bf16, ProductArgs, panels::kThreads) { spectral::product<kPackedBf16>(args); }
ATCA_KERNEL(product_f32, ProductArgs, panels::kThreads) { spectral::product<kPackedF32>(args); }

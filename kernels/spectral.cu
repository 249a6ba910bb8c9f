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

  int index = 0;

  ATCA_DEVICE Left left() const { return {shared_memory() + index * (Left::kBytes + Right::kBytes)}; }
  ATCA_DEVICE Right right() const { return {left().data + Left::kBytes}; }
  ATCA_DEVICE void advance() { index = index == kProductStages - 1 ? 0 : index + 1; }
};

// A thread's part in filling the pipeline. It works out its addresses once for each term, and then only moves them on.
template <Format kFormat>
struct Loader {
  const ProductArgs& args;
  const Item item;
  Stage<kFormat> stage;
  int term = -1;
  int depth = 0;  // the elements of the term's K that are still to load
  int upper = 0;  // where the next tile begins in this thread's two rows of the left factor
  int lower = 0;
  int corner = 0;  // and in the right factor

  ATCA_DEVICE void begin_next_term() {
    const Term& next = args.terms[++term];
    const auto start = [&](const Factor& factor, int row) {
      return sample_in(args, item, row) * factor.sample_stride + item.batch * factor.batch_stride;
    };
    const auto start_of_row = [&](int row) {
      return row < item.rows ? start(next.left, row) + (item.first_row + row) * next.left.row_stride : 0;
    };
    depth = next.depth;
    upper = start_of_row(threadIdx.x / gemm::kRowChunks);
    lower = start_of_row(threadIdx.x / gemm::kRowChunks + gemm::kRowsAtOnce);
    corner = start(next.right, 0) + item.first_column;
  }

  // Every call commits a group, if only an empty one, so that the count of groups in flight is constant.
  ATCA_DEVICE void fill_next() {
    if (depth <= 0 && term < 1) begin_next_term();
    if (depth > 0) {
      const Term& own = args.terms[term];
      stage.left().fill(own.left.data, kProductDepth, [&](int row, int k) {
        return row < item.rows && k < depth ? (row < gemm::kRowsAtOnce ? upper : lower) + k : -1;
      });
      stage.right().fill(own.right.data, kProductColumns, [&](int k, int column) {
        return k < depth && column < item.columns ? corner + k * own.right.row_stride + column : -1;
      });
      depth -= kProductDepth;
      upper += kProductDepth;
      lower += kProductDepth;
      corner += kProductDepth * own.right.row_stride;
    }
    commit_copies();
    stage.advance();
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
  const int listed = tile_count(args.tiles);
  const int rows = args.rows ? args.rows : listed;
  const int columns = args.groups * vectors_in(args.epilogue.channels) * kVector;
  const int k_tiles = divide_up(args.terms[0].depth, kProductDepth) + divide_up(args.terms[1].depth, kProductDepth);

  for (int index = blockIdx.x; index < (args.rows ? listed : 1) * cells_in(args.items); index += gridDim.x) {
    const Cell place = cell_at(args.items, index);
    const int first_row = place.at[1] * kProductRows;
    const int first_column = place.at[2] * kProductColumns;
    const Item item = {place.sample, place.at[0], first_row, first_column, rows - first_row, columns - first_column};
    if (item.rows <= 0) continue;
    const bool has_rows = panels::warp_row() < item.rows;

    __syncthreads();  // no warp still reads the last item's tiles
    Loader<kFormat> loader = {args, item};
#pragma unroll 1
    for (int k = 1; k < kProductStages; ++k) loader.fill_next();
    Stage<kFormat> stage;
    float sums[kProductColumns / 8][4] = {};
#pragma unroll 1
    for (int k = 0; k < k_tiles; ++k, stage.advance()) {
      // Past this, tile k is whole, and no warp still reads the one whose place the next fill takes.
      wait_for_copies<kProductStages - 2>();
      __syncthreads();
      loader.fill_next();
      if (has_rows) panels::multiply<true>(sums, stage.left(), stage.right(), kProductDepth, kProductColumns);
    }
    wait_for_copies<0>();
    if (has_rows) finish(args, item, sums);
  }
}

}  // namespace spectral

ATCA_KERNEL(product_f16, ProductArgs, panels::kThreads) { spectral::product<kPackedF16>(args); }
ATCA_KERNEL(product_bf16, ProductArgs, panels::kThreads) { spectral::product<kPackedBf16>(args); }
ATCA_KERNEL(product_f32, ProductArgs, panels::kThreads) { spectral::product<kPackedF32>(args); }

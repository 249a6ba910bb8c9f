// Convolution as an implicit GEMM over a list of tiles.
//
// M is the cells of the listed tiles, N the output channels, and K the taps times the padded input channels.
// The length of the list is read from device memory, so a fixed launch serves any depth map. That length also
// picks the shape of the blocks, so a few deep patches are cut small enough to fill the chip. Each block loops
// over (M block, N block, phase, split of K) items until none are left. A transposed convolution is one ordinary
// convolution for each phase of its stride. In a grouped one, a block's outputs lie in one band of groups, and K has
// only the inputs of that band.
//
// For each item a block first tabulates, for every row and tap, where the source cell is. Padding, wrapping,
// strides, ragged tiles and resting neighbours all end there, and gemm.cuh sees an offset or "zero". The sums
// come back through shared memory, so that the epilogue sees eight channels to a thread and its accesses coalesce.
//
// Each source cell is read once for each tap, which suits wide layers. staged.cu takes most of the narrow ones.

#include "epilogue.cuh"
#include "gemm.cuh"
#include "moments.cuh"
#include "taps.cuh"
#include "tiles.cuh"

namespace conv {

using gemm::Block;
using gemm::Item;
using gemm::kThreads;
using gemm::Layout;

// The shapes of src/backend/cuda/blocks.rs. A kernel holds those from `kFirst` on. The widest needs so many registers
// that only two blocks fit on a multiprocessor, so layers that cannot use it run in a kernel without it.
template <Format kFormat, int kFirst, class Body>
ATCA_DEVICE void with_block(int shape, Body body) {
  if constexpr (kFirst <= 0) {
    if (shape == 0) return body(Block<kFormat, 128, 128, 64, 64, 4>());
  }
  if constexpr (kFirst <= 1) {
    if (shape == 1) return body(Block<kFormat, 128, 64, 64, 32, 4>());
  }
  if (shape == 2) return body(Block<kFormat, 64, 64, 32, 32, 4>());
  if (shape == 3) return body(Block<kFormat, 128, 32, 32, 32, 4>());
  if (shape == 4) return body(Block<kFormat, 64, 32, 16, 32, 6>());
  body(Block<kFormat, 128, 16, 32, 16, 4>());
}

// Fills in each row's output site, and its source offset for each tap.
ATCA_DEVICE void tabulate(const ConvArgs& args, Layout layout, Item item, int rows) {
  const int row = threadIdx.x;
  if (row >= layout.rows) return;
  const Cell phase = cell_at(args.phases, item.phase);
  Cell cell = item.first_row + row < rows ? locate(args.tiles, item.first_row + row) : Cell{-1};
  Cell target;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    target.at[axis] = cell.at[axis] * args.phases.sides[axis] + phase.at[axis];
    if (target.at[axis] >= args.target_sides[axis]) cell.sample = -1;
  }
  // Each split of K writes a batch of its own.
  target.sample = cell.sample < 0 ? -1 : cell.sample + item.split * args.tiles.fixed_count;
  layout.sites()[row] = {target.sample, index_in(args.target_sides, target)};
  const int first_input = item.first_column / args.band_outputs * args.band_inputs;
  for_each_tap(args, cell, phase, [&](int tap, Site site) {
    layout.offset(tap, row) = site.sample < 0 ? -1 : offset_of(args.source.view, site, first_input);
  });
}

ATCA_DEVICE void finish(const ConvArgs& args, Layout layout, Item item, int rows) {
  const int lane = threadIdx.x % 32, across = divide_up(layout.columns, 4 * kVector);
#pragma unroll 1
  for (int part = threadIdx.x / 32; part < layout.rows / kMomentRows * across; part += kThreads / 32) {
    const int first_row = part / across * kMomentRows, column = (part % across * 4 + lane % 4) * kVector;
    const int channel = item.first_column + column;
    const bool exists =
        column < layout.columns && channel < args.epilogue.channels && item.first_row + first_row < rows;
    Vector values[kThreadRows] = {};
    if (exists) {
      Site sites[kThreadRows];
#pragma unroll
      for (int cell = 0; cell < kThreadRows; ++cell) {
        const int row = first_row + 8 * cell + lane / 4;
        sites[cell] = layout.sites()[row];
        load_four(layout.sum(row, column), values[cell]);
        load_four(layout.sum(row, column + 4), values[cell] + 4);
      }
      run_epilogue(args.epilogue, sites, channel, values);
    }
    if (!args.moments) continue;
    const Moments moments = moments_of(values);
    const int chunk = (item.first_row + first_row) / kMomentRows;
    if (exists && lane < 4) args.moments[chunk * vectors_in(args.epilogue.channels) + channel / kVector] = moments;
  }
}

template <Format kFormat, int kFirst>
ATCA_DEVICE void convolve(const ConvArgs& args) {
  const int tiles = tile_count(args.tiles), rows = tiles * tile_area(args.tiles);
  const int shape = args.shapes ? args.shapes[tiles] : args.shape;
  Layout layout;
  with_block<kFormat, kFirst>(shape, [&](auto block) { layout = block.layout(); });
  const int row_blocks = divide_up(rows, layout.rows),
            column_blocks = divide_up(args.epilogue.channels, layout.columns);
  const int phases = cells_in(args.phases);
  const int splits = divide_up(args.k_tiles, args.split_tiles);

  for (int index = blockIdx.x; index < row_blocks * column_blocks * phases * splits; index += gridDim.x) {
    // Neighbouring blocks share their source cells, which then come from L2.
    const int line = index / column_blocks, plane = line / row_blocks;
    const Item item = {line % row_blocks * layout.rows, index % column_blocks * layout.columns, plane % phases,
                       plane / phases};
    tabulate(args, layout, item, rows);
    __syncthreads();
    with_block<kFormat, kFirst>(shape, [&](auto block) { gemm::multiply<decltype(block)>(args, item); });
    __syncthreads();
    finish(args, layout, item, rows);
    __syncthreads();  // the next item overwrites the sites
  }
}

}  // namespace conv

ATCA_KERNEL(conv_f16_wide, ConvArgs, gemm::kThreads) { conv::convolve<kPackedF16, 0>(args); }
ATCA_KERNEL(conv_f16, ConvArgs, gemm::kThreads) { conv::convolve<kPackedF16, 1>(args); }
ATCA_KERNEL(conv_bf16_wide, ConvArgs, gemm::kThreads) { conv::convolve<kPackedBf16, 0>(args); }
ATCA_KERNEL(conv_bf16, ConvArgs, gemm::kThreads) { conv::convolve<kPackedBf16, 1>(args); }
ATCA_KERNEL(conv_f32, ConvArgs, gemm::kThreads) { conv::convolve<kPackedF32, 2>(args); }

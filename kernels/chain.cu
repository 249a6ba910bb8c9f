// A whole narrow 2D network in one launch: a strided stem on a planar field, 3x3 layers with residual sums, and a head
// whose result is added to the field. The hidden values are f16, and never leave shared memory.
//
// A block takes a tall strip of the hidden grid. Each of its warps keeps one layer's weights for 16 columns, and the
// rows flow from layer to layer through double buffers, a few in each step, with one barrier between steps. So only the
// strip's ends have a halo of rows, and global loads are a step ahead of their use. Every layer computes all the
// columns, of which the outer ones are wrong and never stored. The instructions of the busiest warps bound the speed.
//
// At a stride s, the field is cut into squares of s x s cells that lie half a square off the hidden cells. The stem is
// then a 2x2 convolution whose channels are a square's values, and the head likewise writes a row of squares.

#include <type_traits>

#include "rolling.cuh"
#include "tiles.cuh"

namespace chain {

// `kPlanes` is an eighth of the width, and a warp of a hidden layer computes `kTiles` of them. With a `kBorder` of 1,
// the stem reads one more column on each side, so that all of its own are right.
template <int kPlanes_, int kStride_, int kTiles_, int kMostStrips, int kRows_, int kBorder_>
struct Shape {
  static constexpr int kPlanes = kPlanes_;
  static constexpr int kStride = kStride_;
  static constexpr int kTiles = kTiles_;
  static constexpr int kRows = kRows_;
  static constexpr int kBorder = kBorder_;
  static constexpr int kRowTaps = kStride == 1 ? 3 : 2;  // of the stem and the head
  static constexpr int kRowPairs = (kStride + 1) / 2;    // of a square

  // Every plane has a spare cell before the first column, and two after the last.
  static constexpr int kPlaneBytes = (16 * kMostStrips + 3) * kCellBytes;
  static constexpr int kRowBytes = kPlanes * kPlaneBytes;
  static constexpr int kStepBytes = kRows * kRowBytes;
  // A cell of the staged field holds four channels of one column in two rows, or at stride 1 in one.
  static constexpr int kFieldPlanes = kRowPairs * kStride;
  static constexpr int kFieldStepBytes = kRows * kFieldPlanes * kPlaneBytes;
  // A residual waits in a ring of four steps, in the order of the lanes that wrote it and will read it.
  static constexpr int kKeptRowBytes = kPlanes * kMostStrips * 32 * sizeof(uint2);
};

// A block's part of the hidden grid, and a warp's place in the block.
struct Place {
  int sample;
  int top, rows;      // that it stores
  int left, columns;  // that it stores
  int steps;          // that each layer makes
  int strip;          // the warp's 16 columns
  bool meets_wall;

  ATCA_DEVICE Place(const ChainArgs& args, int rows_a_step, int strip) : strip(strip) {
    const Cell block = cell_at(args.blocks, blockIdx.x);
    sample = block.sample;
    top = block.at[1] * args.block_rows;
    rows = min(args.block_rows, args.head_rows - top);
    left = block.at[2] * args.block_columns;
    columns = min(args.block_columns, args.sides[1] - left);
    steps = divide_up(rows + args.head_lag, rows_a_step);
    const int reach = args.margin + 1;
    const bool ends_a_column = top < reach || top + rows + reach > args.sides[0];
    const bool ends_a_row = left < reach || left + columns + reach > args.sides[1];
    meets_wall = (ends_a_column && !args.periodic[0]) || (ends_a_row && !args.periodic[1]);
  }

  ATCA_DEVICE int column(int lanes) const { return 16 * strip + lanes; }
};

ATCA_DEVICE bool is_past_wall(const ChainArgs& args, int axis, int position, int scale = 1) {
  return !args.periodic[axis] && uint32_t(position) >= uint32_t(scale * args.sides[axis]);
}

// Calls `work` for each of the steps of a warp that starts `delay` steps after the block does.
template <class Work>
ATCA_DEVICE void run_steps(const ChainArgs& args, const Place& place, int delay, Work work) {
#pragma unroll 1
  for (int step = -delay; step < place.steps + args.hidden_layers + 1 - delay; ++step) {
    if (uint32_t(step) < uint32_t(place.steps)) work(step);
    meet_from_any_branch();
  }
}

template <int kCount>
struct alignas(kCount * sizeof(float)) Floats {
  float at[kCount];
};

// Reads the field a step ahead, and stages it in f16. In each pass a thread takes one aligned run of columns.
template <class S>
struct FieldReader {
  static constexpr int kPasses = S::kRows * S::kRowPairs / 2 + S::kBorder;
  static constexpr int kDeep = S::kStride == 1 ? 1 : 2;  // the rows of a pair
  static constexpr int kBesideWall = -(1 << 30);

  const ChainArgs& args;
  const Place& place;
  int cells[kPasses][kDeep];  // within a channel
  int targets[kPasses];       // negative for a pass that has no run for this thread
  int rows[kPasses];          // of the field, in the first step
  Floats<S::kStride> values[kPasses][kDeep][kChainChannels];

  struct Run {
    int line;  // a pair of rows, among those of a step
    int in_block;
    int row;     // of the field, in the first step
    int column;  // of the hidden grid
  };

  ATCA_DEVICE Run run_of(int pass) const {
    const int runs = 16 * args.strips + 2 * S::kBorder;
    const int item = (pass * args.strips + place.strip) * 32 + threadIdx.x % 32;
    const int line = item / runs;
    const int in_block = item % runs - S::kBorder;
    const int row = S::kStride * (place.top - args.field_lag) - S::kStride / 2 + kDeep * line;
    return {line, in_block, row, place.left - args.margin + in_block};
  }

  ATCA_DEVICE FieldReader(const ChainArgs& args, const Place& place) : args(args), place(place) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const Run run = run_of(pass);
      const int target = run.line * S::kStride * S::kPlaneBytes + (run.in_block + 1) * kCellBytes;
      targets[pass] = run.line < S::kRows * S::kRowPairs ? target : -1;
      const bool is_beside_wall = is_past_wall(args, 1, run.column);
      // The threads that the last pass does not need all read the same cells.
      const int column = targets[pass] < 0 ? 0 : wrapped(run.column, args.sides[1], true);
      rows[pass] = is_beside_wall ? kBesideWall : run.row;
#pragma unroll
      for (int row = 0; row < kDeep; ++row) {
        const int wrapped_row = targets[pass] < 0 ? 0 : wrapped(run.row + row, S::kStride * args.sides[0], true);
        cells[pass][row] = (wrapped_row * args.sides[1] + column) * S::kStride;
      }
    }
  }

  ATCA_DEVICE void fetch() {
    const int row_cells = S::kStride * S::kStride * args.sides[1];
    const int channel_cells = row_cells * args.sides[0];
#pragma unroll
    for (int i = 0; i < kPasses * kDeep; ++i) {
      int& cell = cells[i / kDeep][i % kDeep];
      const int offset = place.sample * args.input_stride + cell;
#pragma unroll
      for (int channel = 0; channel < kChainChannels; ++channel) {
        values[i / kDeep][i % kDeep][channel] =
            *reinterpret_cast<const Floats<S::kStride>*>(args.inputs[channel] + offset);
      }
      cell += S::kRows * row_cells;
      if (cell >= channel_cells) cell -= channel_cells;
    }
  }

  ATCA_DEVICE uint32_t scaled_pair(int pass, int row, int column, int channel) const {
    const auto scaled = [&](int own) {
      return fmaf(values[pass][row][own].at[column], args.scales[own], args.shifts[own]);
    };
    return pack_halves(scaled(channel), scaled(channel + 1));
  }

  // The second half of a run belongs to the next square.
  static ATCA_DEVICE int distance(int column) {
    const int shifted = column + S::kStride / 2;
    return shifted % S::kStride * S::kPlaneBytes + shifted / S::kStride * kCellBytes;
  }

  ATCA_DEVICE void stage(int step) const {
    const int buffer = step % 2 * S::kFieldStepBytes;
#pragma unroll
    for (int i = 0; i < kPasses * S::kStride; ++i) {
      const int pass = i / S::kStride;
      const int column = i % S::kStride;
      uint32_t pairs[4] = {};
#pragma unroll
      for (int j = 0; j < 2 * kDeep; ++j) pairs[j] = scaled_pair(pass, j / 2, column, j % 2 * 2);
      if (pass < kPasses - S::kBorder || targets[pass] >= 0) {
        shared_at<uint4>(buffer + targets[pass] + distance(column)) =
            make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
      }
    }
    if (!place.meets_wall) return;
#pragma unroll
    for (int i = 0; i < kPasses * kDeep * S::kStride; ++i) {
      const int pass = i / S::kStride / kDeep;
      const int row = i / S::kStride % kDeep;
      const int field_row = rows[pass] + row + step * S::kRows * S::kStride;
      if (targets[pass] >= 0 && (rows[pass] == kBesideWall || is_past_wall(args, 0, field_row, S::kStride))) {
        shared_at<uint2>(buffer + targets[pass] + distance(i % S::kStride) + row * sizeof(uint2)) = make_uint2(0, 0);
      }
    }
  }
};

// What a warp does with the sums of the stem or of a later hidden layer, which has the number `index`.
template <class S, int kTiles>
struct HiddenWriter {
  const ChainArgs& args;
  const Place& place;
  int index;
  ChainLayer layer;
  int target;  // of this lane, in the first step's first row
  int kept;    // likewise, within a ring

  ATCA_DEVICE HiddenWriter(const ChainArgs& args, const Place& place, int index, int first_plane)
      : args(args), place(place), index(index), layer(args.layers[index]) {
    const int lane = threadIdx.x % 32;
    target = layer.shown_at + first_plane * S::kPlaneBytes + (place.column(0) + 1) * kCellBytes + 4 * lane;
    kept = ((place.strip * S::kPlanes + first_plane) * 32 + lane) * sizeof(uint2);
  }

  ATCA_DEVICE uint32_t& shown(int step, int row, int tile, int half) const {
    return shared_at<uint32_t>(target + step % 2 * S::kStepBytes + row * S::kRowBytes + tile * S::kPlaneBytes +
                               half * 8 * kCellBytes);
  }

  // A row before the first is one of the step before.
  ATCA_DEVICE uint2& in_ring(int ring, int step, int row, int tile) const {
    const int first_row = (row < 0 ? step + 3 : step) % 4u * S::kRows;
    const int ring_row = first_row + (row < 0 ? row + S::kRows : row);
    return shared_at<uint2>(ring + kept + ring_row * S::kKeptRowBytes + tile * 32 * sizeof(uint2));
  }

  template <bool kMayAdd, bool kMayKeep>
  ATCA_DEVICE void write(int step, int row, const float (&sums)[kTiles][4]) const {
    uint32_t halved[kTiles][2];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const uint2 own = rounded(sums[tile]);
      halved[tile][0] = own.x;
      halved[tile][1] = own.y;
      if (!kMayAdd) continue;
      // Each of the two layers since then has put its rows one later.
      const uint2 earlier = in_ring(layer.added_at, step, row - 2, tile);
      halved[tile][0] = multiply_add_halves(earlier.x, layer.added_factor, own.x);
      halved[tile][1] = multiply_add_halves(earlier.y, layer.added_factor, own.y);
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const uint32_t low = activated(halved[tile][0], layer.activation);
      const uint32_t high = activated(halved[tile][1], layer.activation);
      shown(step, row, tile, 0) = low;
      shown(step, row, tile, 1) = high;
      const uint32_t kept_low = layer.keeps_activated ? low : halved[tile][0];
      const uint32_t kept_high = layer.keeps_activated ? high : halved[tile][1];
      if (kMayKeep && layer.kept_at >= 0) in_ring(layer.kept_at, step, row, tile) = make_uint2(kept_low, kept_high);
    }
  }

  // The next layer's padding.
  ATCA_DEVICE void clear_past_walls(int step) const {
    if (!place.meets_wall) return;
#pragma unroll 1
    for (int i = 0; i < 2 * S::kRows; ++i) {
      const int row = place.top + step * S::kRows + i / 2 - (args.field_lag + 1 + index);
      const int column = place.left - args.margin + place.column(threadIdx.x % 32 / 4 + i % 2 * 8);
      if (!is_past_wall(args, 0, row) && !is_past_wall(args, 1, column)) continue;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) shown(step, i / 2, tile, i % 2) = 0;
    }
  }
};

// Each step's rows are staged in the step before. A warp reads, convolves, or if it has the registers does both.
template <class S, bool kReads, bool kConvolves>
ATCA_DEVICE void run_stem(const ChainArgs& args, const Place& place) {
  FieldReader<S> reader(args, place);
  if (kReads) reader.fetch();
  RollingLayer<S::kRowTaps, S::kRowTaps, S::kFieldPlanes, S::kPlanes> layer(args.layers[0].weights, 0);
  const HiddenWriter<S, S::kPlanes> writer(args, place, 0, 0);
  const int first_tap = (place.column(threadIdx.x % 16) + (S::kStride > 1)) * kCellBytes;
  const auto read = [&](int step) {
    if (!kReads || step == place.steps) return;
    reader.stage(step);
    if (step + 1 < place.steps) reader.fetch();
  };
  read(0);
  meet_from_any_branch();
  run_steps(args, place, 0, [&](uint32_t step) {
    if constexpr (kConvolves) {
      const auto write = [&](int row, auto& sums) { writer.template write<false, true>(step, row, sums); };
      layer.template roll<S::kRows, S::kPlaneBytes>(first_tap + step % 2 * S::kFieldStepBytes, write);
      writer.clear_past_walls(step);
    }
    read(step + 1);
  });
}

template <class S>
ATCA_DEVICE void run_hidden(const ChainArgs& args, const Place& place, int index, int group) {
  RollingLayer<3, 3, S::kPlanes, S::kTiles> layer(args.layers[index].weights, group);
  const HiddenWriter<S, S::kTiles> writer(args, place, index, group * S::kTiles);
  const int first_tap = args.layers[index - 1].shown_at + place.column(threadIdx.x % 16) * kCellBytes;
  const auto run = [&](auto ends_block) {
    constexpr bool kEndsBlock = decltype(ends_block)::value;
    run_steps(args, place, index, [&](uint32_t step) {
      layer.template roll<S::kRows, S::kPlaneBytes>(first_tap + step % 2 * S::kStepBytes, [&](int row, auto& sums) {
        writer.template write<kEndsBlock, kEndsBlock>(step, row, sums);
      });
      writer.clear_past_walls(step);
    });
  };
  meet_from_any_branch();
  writer.layer.added_at >= 0 ? run(std::true_type()) : run(std::false_type());
}

// Copies one step's rows of the last hidden layer to global memory. This lane's cell of them starts at `source`.
template <class S>
ATCA_DEVICE void store_features(const ChainArgs& args, const Place& place, int step, int source) {
  const int column = place.column(threadIdx.x % 16);
  const int first_row = step * S::kRows - (args.field_lag + 1 + args.hidden_layers);
  const int rows = column < place.columns ? min(place.rows, args.sides[0] - place.top) : 0;
  const int first_cell = (place.sample * args.sides[0] + place.top + first_row) * args.sides[1] + place.left + column;
#pragma unroll
  for (int i = 0; i < S::kRows * ((S::kPlanes + 1) / 2); ++i) {
    const int row = i % S::kRows;
    const int plane = i / S::kRows * 2 + threadIdx.x / 16 % 2;
    if (uint32_t(first_row + row) < uint32_t(rows) && plane < args.feature_planes) {
      static_cast<uint4*>(args.features)[(first_cell + row * args.sides[1]) * args.feature_planes + plane] =
          shared_at<uint4>(source + row * S::kRowBytes + plane * S::kPlaneBytes);
    }
  }
}

// A tile of the head is one column of a square, and its eight outputs are four channels in each row of a `pair`. A lane
// thus has two channels of a whole run of columns.
template <class S>
ATCA_DEVICE void run_head(const ChainArgs& args, const Place& place, int pair) {
  using Run = Floats<S::kStride>;
  RollingLayer<S::kRowTaps, 3, S::kPlanes, S::kStride, false, (S::kStride > 1)> layer(args.head_weights, pair);
  const int lane = threadIdx.x % 32;
  const int read_column = min(place.column(lane % 16) + args.margin, 16 * args.strips - 1);
  const int first_tap = args.layers[args.hidden_layers].shown_at + read_column * kCellBytes;

  const int field_columns = S::kStride * args.sides[1];
  const int channel_cells = S::kStride * args.sides[0] * field_columns;
  const int channel = S::kStride == 1 ? lane % 4 * 2 : lane % 2 * 2;
  const int row_in_square = S::kStride == 1 ? 0 : 2 * pair + lane % 4 / 2;
  const int first_row = S::kStride * place.top + row_in_square - S::kStride / 2;
  // The rows of squares in which this lane's row of the field exists.
  const int skipped = first_row < 0;
  const int rows = min(place.rows, divide_up(S::kStride * args.sides[0] - first_row, S::kStride)) - skipped;
  const int corner =
      channel * channel_cells + first_row * field_columns + S::kStride * (place.left + place.column(lane / 4));
  const float* sources[2];
  float* targets[2];
  float gains[2];
  float offsets[2];
  uint32_t stored_rows[2][2];  // by channel and by half of the columns
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    sources[i] = args.added + (place.sample * args.added_stride + corner + i * channel_cells);
    targets[i] = args.output + (place.sample * args.output_stride + corner + i * channel_cells);
    gains[i] = args.gains[(channel + i) % kChainChannels];
    offsets[i] = args.offsets[(channel + i) % kChainChannels];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      stored_rows[i][half] = channel + i < args.outputs && place.column(lane / 4 + 8 * half) < place.columns ? rows : 0;
    }
  }

  Run added[S::kRows][2][2] = {};
  meet_from_any_branch();
  run_steps(args, place, args.hidden_layers + 1, [&](uint32_t step) {
    const int source = first_tap + step % 2 * S::kStepBytes;
    layer.template roll<S::kRows, S::kPlaneBytes>(source, [&](int row, auto& sums) {
      const int square = step * S::kRows + row - args.head_lag;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = j % 2;
        const int half = j / 2;
        Run result;
#pragma unroll
        for (int tile = 0; tile < S::kStride; ++tile) {
          result.at[tile] = added[row][i][half].at[tile] + fmaf(sums[tile][2 * half + i], gains[i], offsets[i]);
        }
        Run* target = reinterpret_cast<Run*>(targets[i] + square * S::kStride * field_columns) + 8 * half;
        const Run* next =
            reinterpret_cast<const Run*>(sources[i] + (square + S::kRows) * S::kStride * field_columns) + 8 * half;
        store_if(uint32_t(square - skipped) < stored_rows[i][half], target->at, result.at);
        load_if(args.added && uint32_t(square + S::kRows - skipped) < stored_rows[i][half], added[row][i][half].at,
                next->at);
      }
    });
    if (args.features && pair == 0) store_features<S>(args, place, step, source + kCellBytes);
  });
}

// The warps of a strip are perhaps a reader, and those of the stem, of each hidden layer, and of the head.
template <class S>
ATCA_DEVICE void run(const ChainArgs& args) {
  constexpr int kGroups = S::kPlanes / S::kTiles;
  const int warp = warp_read(threadIdx.x / 32, 0);
  constexpr bool kReadsApart = S::kStride > 2;
  const int role = warp / args.strips - 1 - kReadsApart;
  const Place place(args, S::kRows, warp % args.strips);
  if (kReadsApart && role < -1) {
    run_stem<S, true, false>(args, place);
  } else if (role < 0) {
    run_stem<S, !kReadsApart, true>(args, place);
  } else if (role < args.hidden_layers * kGroups) {
    run_hidden<S>(args, place, 1 + role / kGroups, role % kGroups);
  } else {
    run_head<S>(args, place, role - args.hidden_layers * kGroups);
  }
}

}  // namespace chain

// src/compile/program/chain.rs lists the same shapes.
#define ATCA_CHAIN(width, stride, warps, tiles, strips, rows, border)                \
  ATCA_KERNEL_WITH_ROOM(chain_##width##_stride_##stride, ChainArgs, 32 * warps, 1) { \
    chain::run<chain::Shape<width / 8, stride, tiles, strips, rows, border>>(args);  \
  }

ATCA_CHAIN(8, 1, 16, 1, 4, 4, 0)
ATCA_CHAIN(8, 2, 16, 1, 4, 4, 0)
ATCA_CHAIN(8, 4, 12, 1, 2, 2, 1)
ATCA_CHAIN(16, 1, 12, 2, 3, 4, 0)
ATCA_CHAIN(16, 2, 12, 2, 3, 4, 0)
ATCA_CHAIN(16, 4, 12, 2, 2, 2, 1)
ATCA_CHAIN(24, 1, 8, 3, 2, 4, 1)
ATCA_CHAIN(24, 2, 8, 3, 2, 4, 1)
ATCA_CHAIN(32, 1, 12, 2, 2, 2, 1)
ATCA_CHAIN(32, 2, 12, 2, 2, 2, 1)

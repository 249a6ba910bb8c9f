// Convolution as an implicit GEMM over a list of tiles.
//
// M is the cells of the listed tiles, N the output channels, and K the taps times the padded input channels.
// The length of the list is read from device memory, so a fixed launch serves any depth map: each block loops
// over (M block, N block, phase) items until none are left. A transposed convolution is one ordinary
// convolution for each phase of its stride.
//
// For each item a block first tabulates, for every row and tap, where the source cell is. Padding, wrapping,
// strides, ragged tiles and resting neighbours all end there, and the main loop sees an offset or "zero". That
// loop moves 64 bytes of K at a time through a four-stage cp.async pipeline. In f16, four warps multiply with
// ldmatrix and mma.sync; in f32 each thread computes the same outputs with FMAs. The sums then pass through
// shared memory, so that the chain sees eight channels to a thread and its accesses coalesce.
//
// K is summed in one order whatever the block shape, so the shape does not change the result's bits.
// Wide layers are bound by the tensor cores, and narrow ones by reading each source cell once for each tap.

#include "chain.cuh"
#include "tiles.cuh"

namespace conv {

constexpr int kThreads = 128;
constexpr int kStages = 4;
constexpr int kChunkBytes = 16;
constexpr int kRowChunks = 4;
constexpr int kRowBytes = kRowChunks * kChunkBytes;
constexpr int kRowsAtOnce = kThreads / kRowChunks;

// One operand of one stage: rows of four 16-byte chunks, swizzled so that one chunk of any eight consecutive
// rows covers all the banks.
struct Operand {
  char* data;

  ATCA_DEVICE char* at(int row, int chunk) const {
    return data + row * kRowBytes + (chunk ^ (row >> 1 & 3)) * kChunkBytes;
  }
};

// A block's shape and its shared memory. src/backend/cuda/conv.rs computes the same size.
template <class Element_, int kRows_, int kColumns_, int kWarpRows_, int kWarpColumns_>
struct Block {
  using Element = Element_;
  static constexpr int kRows = kRows_, kColumns = kColumns_, kWarpRows = kWarpRows_, kWarpColumns = kWarpColumns_;
  static constexpr int kChunkElements = kChunkBytes / sizeof(Element);
  static constexpr int kStageBytes = (kRows + kColumns) * kRowBytes;
  // Eight floats of padding keep a half-warp's stores of sums on different banks.
  static constexpr int kSumPitch = kColumns + 8;
  static constexpr int kSumBytes = kRows * kSumPitch * sizeof(float);
  static constexpr int kMainBytes = kStages * kStageBytes > kSumBytes ? kStages * kStageBytes : kSumBytes;
  static_assert(kRows / kWarpRows * (kColumns / kWarpColumns) * 32 == kThreads);
  static_assert(kWarpRows % 16 == 0 && kWarpColumns % 16 == 0 && kRows % kRowsAtOnce == 0);

  // A warp's sums, as the fragments of 16x8 products.
  using Sums = float[kWarpRows / 16][kWarpColumns / 8][4];

  static ATCA_DEVICE Operand cells(int stage) { return {shared_memory() + stage * kStageBytes}; }
  static ATCA_DEVICE Operand weights(int stage) { return {cells(stage).data + kRows * kRowBytes}; }
  static ATCA_DEVICE float* sums() { return reinterpret_cast<float*>(shared_memory()); }
  static ATCA_DEVICE Site* sites() { return reinterpret_cast<Site*>(shared_memory() + kMainBytes); }
  static ATCA_DEVICE int* offsets() { return reinterpret_cast<int*>(sites() + kRows); }  // [tap][row]

  static ATCA_DEVICE int warp_row() { return threadIdx.x / 32 / (kColumns / kWarpColumns) * kWarpRows; }
  static ATCA_DEVICE int warp_column() { return threadIdx.x / 32 % (kColumns / kWarpColumns) * kWarpColumns; }
};

// The source position of a row's first tap. See src/backend/gemm.rs.
ATCA_DEVICE int first_tap(const ConvArgs& args, int axis, int position, int phase) {
  if (args.phases[axis] == 1) return position * args.stride[axis] - args.padding[axis];
  return position + (phase + args.padding[axis]) / args.phases[axis] - (args.taps[axis] - 1);
}

// Fills in each row's output site, and its source offset for each tap.
template <class B>
ATCA_DEVICE void tabulate(const ConvArgs& args, int first_row, int rows, int phase) {
  const int phase_y = phase / args.phases[1], phase_x = phase % args.phases[1];
  for (int row = threadIdx.x; row < B::kRows; row += kThreads) {
    const Cell cell = first_row + row < rows ? locate(args.tiles, first_row + row) : Cell{-1, 0, 0};
    const int target_y = cell.y * args.phases[0] + phase_y, target_x = cell.x * args.phases[1] + phase_x;
    const bool live = cell.sample >= 0 && target_y < args.target_extent[0] && target_x < args.target_extent[1];
    B::sites()[row] = {live ? cell.sample : -1, target_y * args.target_extent[1] + target_x};

    const int top = first_tap(args, 0, cell.y, phase_y), left = first_tap(args, 1, cell.x, phase_x);
    for (int tap_y = 0; tap_y < args.taps[0]; ++tap_y) {
      const int y = wrapped(top + tap_y, args.source_extent[0], args.periodic[0]);
      for (int tap_x = 0; tap_x < args.taps[1]; ++tap_x) {
        const int x = wrapped(left + tap_x, args.source_extent[1], args.periodic[1]);
        bool real = live && y >= 0 && x >= 0;
        if (real && args.resting_step >= 0) {
          real = int(args.tiles.depths[patch_of(args.tiles.grid, cell.sample, y, x)]) > args.resting_step;
        }
        B::offsets()[(tap_y * args.taps[1] + tap_x) * B::kRows + row] =
            real ? offset_of(args.source, {cell.sample, y * args.source_extent[1] + x}, 0) : -1;
      }
    }
  }
}

// A thread's part in filling the pipeline: one chunk of K, for every 32nd row of both operands.
template <class B>
struct Loader {
  const ConvArgs& args;
  const char* weights;  // this thread's first chunk of the next tile
  int columns;          // that exist in this block
  int tap, channel;     // of this thread's next chunk

  ATCA_DEVICE Loader(const ConvArgs& args, int first_column, int phase)
      : args(args), columns(padded_outputs() - first_column), tap(0), channel(0) {
    const size_t first_row = size_t(phase) * args.k_tiles * padded_outputs() + first_column;
    weights = static_cast<const char*>(args.weights) + first_row * kRowBytes + threadIdx.x * kChunkBytes;
    skip(threadIdx.x % kRowChunks);
  }

  ATCA_DEVICE int padded_outputs() const { return vectors_in(args.chain.channels) * kVector; }

  ATCA_DEVICE void skip(int chunks) {
    const int pitch = vectors_in(args.source.channels) * kVector;
    for (channel += chunks * B::kChunkElements; channel >= pitch; channel -= pitch) ++tap;
  }

  ATCA_DEVICE void load(int stage) {
    const int chunk = threadIdx.x % kRowChunks, first = threadIdx.x / kRowChunks;
    const auto* source = static_cast<const typename B::Element*>(args.source.data);
    const bool in_kernel = tap < args.taps[0] * args.taps[1];
#pragma unroll
    for (int row = 0; row < B::kRows; row += kRowsAtOnce) {
      const int offset = in_kernel ? B::offsets()[tap * B::kRows + first + row] : -1;
      copy_async(B::cells(stage).at(first + row, chunk), source + (offset >= 0 ? offset + channel : 0), offset >= 0);
    }
#pragma unroll
    for (int row = 0; row < B::kColumns; row += kRowsAtOnce) {
      if (first + row >= B::kColumns) break;
      const bool real = first + row < columns;
      copy_async(B::weights(stage).at(first + row, chunk), real ? weights + row * kRowBytes : args.weights, real);
    }
    weights += padded_outputs() * kRowBytes;
    skip(kRowChunks);
  }
};

template <class B>
ATCA_DEVICE void multiply_halves(int stage, typename B::Sums& sums) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int chunk = 0; chunk < kRowChunks; chunk += 2) {
    uint32_t a[B::kWarpRows / 16][4], b[B::kWarpColumns / 16][4];
#pragma unroll
    for (int m = 0; m < B::kWarpRows / 16; ++m) {
      load_matrices(a[m], B::cells(stage).at(B::warp_row() + 16 * m + lane % 16, chunk + lane / 16));
    }
#pragma unroll
    for (int n = 0; n < B::kWarpColumns / 16; ++n) {
      const int row = B::warp_column() + 16 * n + lane / 16 * 8 + lane % 8;
      load_matrices(b[n], B::weights(stage).at(row, chunk + lane / 8 % 2));
    }
#pragma unroll
    for (int m = 0; m < B::kWarpRows / 16; ++m) {
#pragma unroll
      for (int n = 0; n < B::kWarpColumns / 8; ++n) {
        multiply_accumulate(sums[m][n], a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
      }
    }
  }
}

template <class B>
ATCA_DEVICE void multiply_floats(int stage, typename B::Sums& sums) {
  const int first_row = B::warp_row() + threadIdx.x % 32 / 4, first_column = B::warp_column() + threadIdx.x % 4 * 2;
#pragma unroll
  for (int chunk = 0; chunk < kRowChunks; ++chunk) {
    float4 a[B::kWarpRows / 8];
#pragma unroll
    for (int i = 0; i < B::kWarpRows / 8; ++i) {
      a[i] = *reinterpret_cast<const float4*>(B::cells(stage).at(first_row + 8 * i, chunk));
    }
#pragma unroll
    for (int j = 0; j < B::kWarpColumns / 4; ++j) {
      const float4 b = *reinterpret_cast<const float4*>(B::weights(stage).at(first_column + j / 2 * 8 + j % 2, chunk));
#pragma unroll
      for (int i = 0; i < B::kWarpRows / 8; ++i) {
        float& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
        sum = fmaf(a[i].w, b.w, fmaf(a[i].z, b.z, fmaf(a[i].y, b.y, fmaf(a[i].x, b.x, sum))));
      }
    }
  }
}

template <class B>
ATCA_DEVICE void accumulate(const ConvArgs& args, int first_column, int phase, typename B::Sums& sums) {
  Loader<B> loader(args, first_column, phase);
  // Every round commits a group, if only an empty one, so that the count of groups in flight is constant.
#pragma unroll
  for (int tile = 0; tile < kStages - 1; ++tile) {
    if (tile < args.k_tiles) loader.load(tile);
    commit_copies();
  }
#pragma unroll 1
  for (int tile = 0; tile < args.k_tiles; ++tile) {
    wait_for_copies<kStages - 2>();
    // Past this barrier the tile is whole, and no warp still reads the stage that is filled next.
    __syncthreads();
    if (tile + kStages - 1 < args.k_tiles) loader.load((tile + kStages - 1) % kStages);
    commit_copies();
    if constexpr (sizeof(typename B::Element) == 2) {
      multiply_halves<B>(tile % kStages, sums);
    } else {
      multiply_floats<B>(tile % kStages, sums);
    }
  }
}

template <class B>
ATCA_DEVICE void share_sums(const typename B::Sums& sums) {
  const int row = B::warp_row() + threadIdx.x % 32 / 4, column = B::warp_column() + threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < B::kWarpRows / 8; ++i) {
#pragma unroll
    for (int n = 0; n < B::kWarpColumns / 8; ++n) {
      *reinterpret_cast<float2*>(B::sums() + (row + 8 * i) * B::kSumPitch + column + 8 * n) =
          make_float2(sums[i / 2][n][i % 2 * 2], sums[i / 2][n][i % 2 * 2 + 1]);
    }
  }
}

template <class B>
ATCA_DEVICE void finish(const ConvArgs& args, int first_column) {
  constexpr int kVectors = B::kColumns / kVector, kRowsAcross = kThreads / kVectors;
  constexpr int kCells = B::kRows / kRowsAcross < 4 ? B::kRows / kRowsAcross : 4;
  const int column = threadIdx.x % kVectors * kVector;
  if (first_column + column >= args.chain.channels) return;
#pragma unroll 1
  for (int first = threadIdx.x / kVectors; first < B::kRows; first += kCells * kRowsAcross) {
    Site sites[kCells];
    Vector values[kCells];
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      const int row = first + cell * kRowsAcross;
      sites[cell] = B::sites()[row];
      load_floats(B::sums() + row * B::kSumPitch + column, values[cell]);
    }
    run_chain(args.chain, sites, first_column + column, values);
  }
}

template <class B>
ATCA_DEVICE void convolve(const ConvArgs& args) {
  const int rows = row_count(args.tiles), row_blocks = divide_up(rows, B::kRows);
  const int column_blocks = divide_up(args.chain.channels, B::kColumns);
  const int items = row_blocks * column_blocks * args.phases[0] * args.phases[1];
  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    // Neighbouring blocks share their source cells, which then come from L2.
    const int first_column = item % column_blocks * B::kColumns;
    const int first_row = item / column_blocks % row_blocks * B::kRows, phase = item / column_blocks / row_blocks;
    tabulate<B>(args, first_row, rows, phase);
    __syncthreads();
    typename B::Sums sums = {};
    accumulate<B>(args, first_column, phase, sums);
    __syncthreads();  // the sums take the pipeline's memory
    share_sums<B>(sums);
    __syncthreads();
    finish<B>(args, first_column);
    __syncthreads();  // the next item overwrites the sites
  }
}

}  // namespace conv

#define ATCA_CONV(type, Element, rows, columns, warp_rows, warp_columns)                \
  ATCA_KERNEL(conv_##type##_##rows##x##columns, ConvArgs, conv::kThreads) {             \
    conv::convolve<conv::Block<Element, rows, columns, warp_rows, warp_columns>>(args); \
  }

ATCA_CONV(f16, uint16_t, 128, 128, 64, 64)
ATCA_CONV(f16, uint16_t, 128, 64, 64, 32)
ATCA_CONV(f16, uint16_t, 64, 64, 32, 32)
ATCA_CONV(f16, uint16_t, 64, 32, 16, 32)
ATCA_CONV(f16, uint16_t, 128, 16, 32, 16)
ATCA_CONV(f32, float, 64, 64, 32, 32)
ATCA_CONV(f32, float, 128, 16, 32, 16)

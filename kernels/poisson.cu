// A transform along the first axis of each plane, which becomes the last: a product with a small matrix, in f32.
//
// A block makes 32 lines by 32 modes of the result, from tiles of 32 points in shared memory. Both operands have the
// summed axis first, so every load and store is a whole row. A thread holds four lines of one mode. At the sizes of a
// residual it is bound by launch latency.

#include "tiles.cuh"

ATCA_KERNEL(transform, TransformArgs, kBlockThreads) {
  constexpr int kTile = kTransformTile, kWarps = kBlockThreads / 32, kEach = kTile / kWarps;
  static_assert(kTile == 32 && kEach == 4);
  float* values = reinterpret_cast<float*>(shared_memory());  // [point][line]
  float* factors = values + kTile * kTile;                    // [point][mode]
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int across = divide_up(args.modes, kTile), down = divide_up(args.lines, kTile),
            plane = blockIdx.x / across / down;
  const int first_line = blockIdx.x / across % down * kTile, mode = blockIdx.x % across * kTile + lane;

  float sums[kEach] = {};
  for (int first = 0; first < args.points; first += kTile) {
    for (int row = warp; row < kTile; row += kWarps) {
      const int point = first + row, line = first_line + lane;
      const bool real = point < args.points;
      values[row * kTile + lane] =
          real && line < args.lines ? args.source[(plane * args.points + point) * args.lines + line] : 0;
      factors[row * kTile + lane] = real && mode < args.modes ? args.matrix[point * args.modes + mode] : 0;
    }
    __syncthreads();
#pragma unroll 8
    for (int row = 0; row < kTile; ++row) {
      const float4 four = reinterpret_cast<const float4*>(values + row * kTile)[warp];
      const float factor = factors[row * kTile + lane];
      sums[0] += four.x * factor, sums[1] += four.y * factor, sums[2] += four.z * factor, sums[3] += four.w * factor;
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int line = first_line + warp * kEach + i, index = line * args.modes + mode;
    if (line >= args.lines || mode >= args.modes) continue;
    args.target[plane * args.lines * args.modes + index] = args.scale ? sums[i] * args.scale[index] : sums[i];
  }
}

// An estimator's head in one launch: a 1x1 layer, an activation, a second 1x1 layer, an exponential, and the mean over
// each patch, which then goes through the usual epilogue.
//
// The rows of a warp's products are 16 patches, and it takes their cells in turn, so the means need no exchange between
// lanes. The features come straight from global memory, in an order of K that gives each lane eight adjacent bytes.
// Reading them bounds the speed.

#include "epilogue.cuh"
#include "halves.cuh"

namespace pooled_head {

constexpr int kThreads = 64;
constexpr int kAtOnce = 8;  // the cells whose loads are in flight together

// The fragments are [step][tile] of the first layer, the two tiles of its bias, the second layer, and its bias.
struct Weights {
  uint2 fragments[8];

  // Adds the second layer's exponentials, which are powers of two since the host has scaled its weights.
  ATCA_DEVICE void add_cell(const PooledHeadArgs& args, const uint32_t (&features)[2][4], float (&totals)[4]) const {
    uint32_t hidden[4] = {};
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      if (8 * tile >= args.hidden) break;
      float sums[4];
      start_from(fragments[4 + tile], sums);
      multiply_accumulate<false>(sums, features[0], fragments[tile].x, fragments[tile].y);
      if (args.pitch > 16) multiply_accumulate<false>(sums, features[1], fragments[2 + tile].x, fragments[2 + tile].y);
      const uint2 halved = rounded(sums);
      hidden[2 * tile] = activated(halved.x, args.activation);
      hidden[2 * tile + 1] = activated(halved.y, args.activation);
    }
    float logarithms[4];
    start_from(fragments[7], logarithms);
    multiply_accumulate<false>(logarithms, hidden, fragments[6].x, fragments[6].y);
#pragma unroll
    for (int i = 0; i < 4; ++i) totals[i] += quick_exp2(logarithms[i]);
  }

  static ATCA_DEVICE void start_from(const uint2& bias, float (&sums)[4]) {
    sums[0] = sums[2] = __uint_as_float(bias.x);
    sums[1] = sums[3] = __uint_as_float(bias.y);
  }
};

// The first of this lane's features in a patch. A row past the last patch repeats that one.
ATCA_DEVICE const uint16_t* features_of(const PooledHeadArgs& args, int patch) {
  const Cell corner = corner_of(args.grid, min(patch, args.patches - 1));
  const int cell = corner.sample * cells_in(args.grid.extent) + index_in(args.grid.extent.sides, corner);
  return args.features + (cell * args.pitch + threadIdx.x % 4 * 4);
}

}  // namespace pooled_head

ATCA_KERNEL(pool_head, PooledHeadArgs, pooled_head::kThreads) {
  using namespace pooled_head;
  const int lane = threadIdx.x % 32;
  const int first_patch = (blockIdx.x * kThreads + threadIdx.x) / 32 * 16 + lane / 4;
  Weights weights;
#pragma unroll
  for (int i = 0; i < 8; ++i) weights.fragments[i] = static_cast<const uint2*>(args.weights)[32 * i + lane];
  const uint16_t* const patches[2] = {features_of(args, first_patch), features_of(args, first_patch + 8)};
  const int area = cells_in(args.grid.patch);

  float totals[4] = {};
#pragma unroll 1
  for (int first = 0; first < area; first += kAtOnce) {
    uint32_t features[kAtOnce][2][4] = {};
    const Cell own = cell_at(args.grid.patch, min(first + lane % kAtOnce, area - 1));
    const int own_distance = index_in(args.grid.extent.sides, own) * args.pitch;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int distance = warp_read(own_distance, i);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int step = j / 2;
        if (16 * step + lane % 4 * 4 >= args.pitch) continue;
        const uint2 four = *reinterpret_cast<const uint2*>(patches[j % 2] + distance + 16 * step);
        features[i][step][j % 2] = four.x;
        features[i][step][j % 2 + 2] = four.y;
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i < area) weights.add_cell(args, features[i], totals);
    }
  }

  // The first two lanes of each four collect the outputs of that four's two patches.
  Vector means[1];
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const uint32_t upper = warp_read(__float_as_uint(totals[i % 2]), lane / 4 * 4 + i / 2);
    const uint32_t lower = warp_read(__float_as_uint(totals[i % 2 + 2]), lane / 4 * 4 + i / 2);
    means[0][i] = __uint_as_float(lane % 2 ? lower : upper) * args.cell_share;
  }
  const int patch = first_patch + lane % 2 * 8;
  if (lane % 4 >= 2 || patch >= args.patches) return;
  const int each = cells_in(args.grid.counts);
  run_epilogue(args.epilogue, {Site{patch / each, patch % each}}, 0, means);
}

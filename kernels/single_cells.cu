// A run of small layers on one cell of each sample, such as those that embed an equation's parameters.
//
// A launch for each would take longer than its work. A block takes a sample, and its warps take turns at 32 channels of
// a layer. Eight lanes share the inputs of each vector of those, so that all of their loads are in flight together.
// The block meets at a barrier only before a layer that needs an earlier one's result.

#include "epilogue.cuh"
#include "pointwise.cuh"
#include "sums.cuh"

namespace single_cell {

constexpr int kTeam = 8;
constexpr int kWarpChannels = 32 / kTeam * kVector;

ATCA_DEVICE void compute(const SingleCellArgs& args, const SingleCellLayer& layer, int channel) {
  const Site sites[1] = {{int(blockIdx.x), 0}};
  const int member = threadIdx.x % kTeam;
  const int pitch = vectors_in(layer.channels) * kVector;
  const bool exists = channel < layer.channels;
  Vector values[1] = {};
  if (layer.weights) {
    for (int first = member * kVector; exists && first < layer.source.channels; first += kTeam * kVector) {
      add_pointwise(layer.source, sites[0], first, layer.weights + channel, pitch, values[0]);
    }
    transform(values, [](float value, int, int) { return team_sum(value, kTeam); });
  }
  if (!exists || member > 0) return;
  if (!layer.weights) load_cells(layer.source, sites, channel, values);
#pragma unroll 1
  for (int op = layer.first_op; op < layer.end_op; ++op) apply(args.ops[op], sites, channel, values);
}

}  // namespace single_cell

ATCA_KERNEL(single_cells, SingleCellArgs, kBlockThreads) {
  int turn = 0;
#pragma unroll 1
  for (int index = 0; index < args.layer_count; ++index) {
    const SingleCellLayer& layer = args.layers[index];
    if (layer.waits) __syncthreads();
#pragma unroll 1
    for (int first = 0; first < layer.channels; first += single_cell::kWarpChannels, ++turn) {
      if (turn % (kBlockThreads / 32) != int(threadIdx.x / 32)) continue;
      single_cell::compute(args, layer, first + threadIdx.x % 32 / single_cell::kTeam * kVector);
    }
  }
}

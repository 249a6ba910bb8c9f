// Depthwise convolution over a list of tiles: each channel has a filter of its own, so there is no product for the
// tensor cores. A thread computes eight channels of one cell, in f32 and with f32 weights, and neighbouring threads
// take neighbouring channels. Each tap reads its source cell and its weights again, so the L1 cache bounds the speed.

#include "chain.cuh"
#include "taps.cuh"

ATCA_KERNEL(depthwise, ConvArgs, kBlockThreads) {
  const int pitch = vectors_in(args.chain.channels) * kVector;
  map_cells(args.tiles, args.chain, [&](Cell cell, Site, int channel, Vector& values) {
    const Cell own = own_corner(args, cell);
    const int top = first_tap(args, 0, cell.y, 0), left = first_tap(args, 1, cell.x, 0);
    const float* filter = static_cast<const float*>(args.weights) + channel;
#pragma unroll 1
    for (int tap_y = 0; tap_y < args.taps[0]; ++tap_y) {
      const int y = wrapped(top + tap_y * args.dilation[0], args.source_extent[0], args.periodic[0]);
#pragma unroll 1
      for (int tap_x = 0; tap_x < args.taps[1]; ++tap_x, filter += pitch) {
        const int x = wrapped(left + tap_x * args.dilation[1], args.source_extent[1], args.periodic[1]);
        if (source_offset(args, own, y, x) < 0) continue;
        Vector next, weights;
        load(args.source, {cell.sample, y * args.source_extent[1] + x}, channel, next);
        load_floats(filter, weights);
#pragma unroll
        for (int i = 0; i < kVector; ++i) values[i] = fmaf(next[i], weights[i], values[i]);
      }
    }
  });
}

// Depthwise convolution over a list of tiles: each channel has a filter of its own, so there is no product for the
// tensor cores. A thread computes eight channels of one cell, in f32 and with f32 weights, and neighbouring threads
// take neighbouring channels. Each tap reads its source cell and its weights again, so the L1 cache bounds the speed.

#include "epilogue.cuh"
#include "taps.cuh"

ATCA_KERNEL(depthwise, ConvArgs, kBlockThreads) {
  const int pitch = vectors_in(args.epilogue.channels) * kVector;
  run_on_cells(args.tiles, args.epilogue, [&](Cell cell, Site, int channel, Vector& values) {
    const float* filter = static_cast<const float*>(args.weights) + channel;
    for_each_tap(args, cell, Cell{}, [&](int tap, Site site) {
      if (site.sample < 0) return;
      Vector next, weights;
      load(args.source.view, site, channel, next);
      load_floats(filter + tap * pitch, weights);
#pragma unroll
      for (int i = 0; i < kVector; ++i) values[i] = fmaf(next[i], weights[i], values[i]);
    });
  });
}

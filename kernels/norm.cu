// GroupNorm, from moments of parts of the source.
//
// Where it can, the convolution that writes the source also writes its moments, and `normalise` is the only
// launch. Otherwise `channel_moments` comes first. On a small field, a staged convolution that follows takes the place
// of `normalise`. Both kernels are bound by memory.

#include "epilogue.cuh"
#include "statistics.cuh"
#include "tiles.cuh"

constexpr int kNormChannels = 64;  // to a block
constexpr int kNormLanes = kBlockThreads / (kNormChannels / kVector);

// A block takes 64 channels of one chunk of one sample. Shared memory: moments for 32 lanes x 64 channels.
ATCA_KERNEL(channel_moments, MomentArgs, kBlockThreads) {
  const MomentTable& table = args.table;
  const int channel_blocks = divide_up(table.units, kNormChannels), cells = tile_area(args.tiles);
  const int first_channel = blockIdx.x % channel_blocks * kNormChannels;
  const int chunk = blockIdx.x / channel_blocks % table.chunks, tile = blockIdx.x / channel_blocks / table.chunks;
  if (tile >= tile_count(args.tiles)) return;
  const int sample = sample_of(args.tiles, tile);

  const int lane = threadIdx.x / (kNormChannels / kVector), vector = threadIdx.x % (kNormChannels / kVector);
  const int channel = first_channel + vector * kVector;
  const int end = channel < table.units ? min((chunk + 1) * kNormChunkCells, cells) : 0;
  Moments own[kVector] = {};
#pragma unroll 4
  for (int cell = chunk * kNormChunkCells + lane; cell < end; cell += kNormLanes) {
    Vector values;
    load(args.source, {sample, cell}, channel, values);
#pragma unroll
    for (int i = 0; i < kVector; ++i) add_to(own[i], {values[i], double(values[i]) * values[i]});
  }

  // Within a vector, channels are rotated by the vector's number, which spreads both passes over the banks.
  Moments* lanes = reinterpret_cast<Moments*>(shared_memory());
  const auto slot = [](int vector, int i) { return vector * kVector + (i + vector) % kVector; };
#pragma unroll
  for (int i = 0; i < kVector; ++i) lanes[lane * kNormChannels + slot(vector, i)] = own[i];
  __syncthreads();
  if (int(threadIdx.x) >= min(kNormChannels, table.units - first_channel)) return;
  Moments total = {};
  for (int other = 0; other < kNormLanes; ++other) {
    add_to(total, lanes[other * kNormChannels + slot(threadIdx.x / kVector, threadIdx.x % kVector)]);
  }
  table.data[(tile * table.chunks + chunk) * table.units + first_channel + threadIdx.x] = total;
}

// Each of a sample's blocks finishes the statistics for itself, and then normalises its share of the cells.
ATCA_KERNEL(normalise, NormArgs, kBlockThreads) {
  constexpr int kCells = 4;
  const int tile = blockIdx.x / args.slices, slice = blockIdx.x % args.slices;
  if (tile >= tile_count(args.tiles)) return;
  const int sample = sample_of(args.tiles, tile), vectors = vectors_in(args.source.channels),
            cells = tile_area(args.tiles);
  const Scales scales(shared_memory(), args.source.channels);
  find_scales<kBlockThreads>(args.norm, tile, scales);
  __syncthreads();

  // A thread takes a cell from each quarter of the sample, so that it has four loads in flight.
  const int quarter = divide_up(cells, kCells);
  for (int index = slice * kBlockThreads + threadIdx.x; index < quarter * vectors;
       index += args.slices * kBlockThreads) {
    const int channel = index % vectors * kVector;
    Site sites[kCells];
#pragma unroll
    for (int i = 0; i < kCells; ++i) {
      const int cell = i * quarter + index / vectors;
      sites[i] = {cell < cells ? sample : -1, cell};
    }
    Vector values[kCells];
    load_cells(args.source, sites, channel, values);
    scales.apply(channel, values);
    run_epilogue(args.epilogue, sites, channel, values);
  }
}

// GroupNorm's statistics, as a scale and a shift for each sample and channel, which a chain then applies.
//
// The first kernel sums each channel over chunks of cells, and the second combines the chunks of each group.
// Sums are f64, so a mean far from zero costs no accuracy, and their order follows from the shapes alone.
// The first kernel is bound by reading the source.

#include "chain.cuh"
#include "tiles.cuh"

constexpr int kNormChannels = 64;  // to a block
constexpr int kNormLanes = kBlockThreads / (kNormChannels / kVector);

// A block takes 64 channels of one chunk of one sample. Shared memory: 32 lanes x 64 channels x 2 doubles.
ATCA_KERNEL(norm_partial_sums, NormArgs, kBlockThreads) {
  const int pitch = vectors_in(args.source.channels) * kVector, channel_blocks = divide_up(pitch, kNormChannels);
  const int first_channel = blockIdx.x % channel_blocks * kNormChannels;
  const int chunk = blockIdx.x / channel_blocks % args.chunks, sample = blockIdx.x / channel_blocks / args.chunks;
  if (sample >= tile_count(args.tiles)) return;

  const int lane = threadIdx.x / (kNormChannels / kVector), column = threadIdx.x % (kNormChannels / kVector) * kVector;
  const int end = min((chunk + 1) * kNormChunkCells, args.tiles.grid.extent[0] * args.tiles.grid.extent[1]);
  double sums[kVector] = {}, squares[kVector] = {};
  for (int cell = chunk * kNormChunkCells + lane; cell < end && first_channel + column < pitch; cell += kNormLanes) {
    Vector values;
    load(args.source, {sample, cell}, first_channel + column, values);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const double value = values[i];
      sums[i] += value;
      squares[i] += value * value;
    }
  }

  double* lanes = reinterpret_cast<double*>(shared_memory());
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    lanes[(lane * kNormChannels + column + i) * 2] = sums[i];
    lanes[(lane * kNormChannels + column + i) * 2 + 1] = squares[i];
  }
  __syncthreads();
  if (int(threadIdx.x) >= 2 * min(kNormChannels, pitch - first_channel)) return;
  double total = 0;
  for (int other = 0; other < kNormLanes; ++other) total += lanes[other * kNormChannels * 2 + threadIdx.x];
  args.partial_sums[((sample * args.chunks + chunk) * pitch + first_channel) * 2 + threadIdx.x] = total;
}

// A block takes one group of one sample. Shared memory: 2 doubles for each thread.
ATCA_KERNEL(norm_finish, NormArgs, kBlockThreads) {
  const int sample = blockIdx.x / args.groups, group = blockIdx.x % args.groups;
  if (sample >= tile_count(args.tiles)) return;
  const int pitch = vectors_in(args.source.channels) * kVector, width = args.source.channels / args.groups;

  double sum = 0, square = 0;
  for (int index = threadIdx.x; index < args.chunks * width; index += kBlockThreads) {
    const int at = (sample * args.chunks + index / width) * pitch + group * width + index % width;
    sum += args.partial_sums[2 * at];
    square += args.partial_sums[2 * at + 1];
  }
  double* sums = reinterpret_cast<double*>(shared_memory());
  double* squares = sums + kBlockThreads;
  sums[threadIdx.x] = sum;
  squares[threadIdx.x] = square;
  __syncthreads();
  for (uint32_t half = kBlockThreads / 2; half > 0; half /= 2) {
    if (threadIdx.x < half) {
      sums[threadIdx.x] += sums[threadIdx.x + half];
      squares[threadIdx.x] += squares[threadIdx.x + half];
    }
    __syncthreads();
  }

  const double count = double(width) * args.tiles.grid.extent[0] * args.tiles.grid.extent[1];
  const double mean = sums[0] / count, gain = rsqrt(fmax(squares[0] / count - mean * mean, 0.0) + args.epsilon);
  for (int channel = group * width + threadIdx.x; channel < (group + 1) * width; channel += kBlockThreads) {
    args.scale[sample * pitch + channel] = gain * args.weight[channel];
    args.shift[sample * pitch + channel] = args.bias[channel] - mean * gain * args.weight[channel];
  }
}

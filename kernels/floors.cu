// Raises a gas's density, and then its energy, until the density and the pressure reach their floors.
//
// The field is planar f32 with the channels density, momenta and energy, and changes in place. Threads stride over the
// cells, and write only a value that is too low. It is bound by memory.

#include "args.cuh"
#include "device.cuh"

// A value that is not finite stays, so that the engine still reports it.
ATCA_DEVICE bool is_under(float value, float least) { return value < least && value >= -3.402823466e38f; }

ATCA_KERNEL(raise_to_floors, FloorArgs, kBlockThreads) {
  const uint32_t count = args.samples * args.cells;
  for (uint32_t at = blockIdx.x * kBlockThreads + threadIdx.x; at < count; at += gridDim.x * kBlockThreads) {
    const uint32_t sample = at / args.cells;
    float* const density = args.field + sample * args.channels * args.cells + at % args.cells;
    float* const energy = density + (args.channels - 1) * args.cells;

    float mass = *density;
    if (is_under(mass, args.density)) *density = mass = args.density;
    float momentum_squared = 0.0f;
    for (const float* momentum = density + args.cells; momentum < energy; momentum += args.cells) {
      momentum_squared += *momentum * *momentum;
    }
    const float least_energy = 0.5f * momentum_squared / mass + args.pressure / (args.gamma[sample] - 1.0f);
    if (is_under(*energy, least_energy)) *energy = least_energy;
  }
}

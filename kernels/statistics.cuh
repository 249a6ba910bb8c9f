// From the moments of a GroupNorm's source to a scale and a shift for each channel of one sample.
//
// Moments are f64, so a mean far from zero costs no accuracy, and the order of their sum follows from the shapes alone.
#pragma once

#include "sums.cuh"
#include "values.cuh"

ATCA_DEVICE void add_to(Moments& total, Moments more) {
  total.sum += more.sum;
  total.square += more.square;
}

// Shared memory: the moments of each warp, and then a scale and a shift for each padded channel.
struct Scales {
  Moments* of_warps;
  float* factors;
  float* shifts;

  ATCA_DEVICE Scales(void* memory, int channels) {
    of_warps = static_cast<Moments*>(memory);
    factors = reinterpret_cast<float*>(of_warps + kBlockThreads / 32);
    shifts = factors + vectors_in(channels) * kVector;
  }

  template <int kCells>
  ATCA_DEVICE void apply(int channel, Vector (&values)[kCells]) const {
    Vector factor, shift;
    load_floats(factors + channel, factor);
    load_floats(shifts + channel, shift);
    transform(values, [&](float value, int, int i) { return fmaf(value, factor[i], shift[i]); });
  }
};

// Adds this thread's share of the moments that a table has of the channels from `start` to `end`.
ATCA_DEVICE void add_share(Moments& own, const MomentTable& table, int tile, int start, int end, int team) {
  const int first = max(start - table.first_channel, 0) >> table.unit_shift;
  const int units = min((end - table.first_channel) >> table.unit_shift, table.units) - first;
  const Moments* moments = table.data + tile * table.chunks * table.units + first;
#pragma unroll 4
  for (int index = threadIdx.x & (team - 1); index < table.chunks * units; index += team) {
    add_to(own, moments[index / units * table.units + index % units]);
  }
}

// Every member of a team gets the same total.
ATCA_DEVICE Moments team_total(Moments own, int team, Moments* of_warps) {
  for (int distance = min(team, 32) / 2; distance > 0; distance /= 2) {
    const int other = threadIdx.x % 32 ^ distance;
    add_to(own, {warp_read_double(own.sum, other), warp_read_double(own.square, other)});
  }
  if (team <= 32) return own;
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
  __syncthreads();
  Moments total = {};
  for (int warp = 0; warp < team / 32; ++warp) add_to(total, of_warps[(threadIdx.x & -team) / 32 + warp]);
  return total;
}

// A team of threads takes each group. Teams are wider than a warp only if one round serves all the groups.
// The scales can be read after the next barrier.
template <int kThreads>
ATCA_DEVICE void find_scales(const GroupNorm& norm, int tile, Scales scales) {
  const int team = 1 << norm.team_shift;
#pragma unroll 1
  for (int first = 0; first < norm.groups; first += kThreads >> norm.team_shift) {
    const int group = first + (threadIdx.x >> norm.team_shift);
    const int start = min(group, norm.groups) * norm.width;
    const int end = min(group + 1, norm.groups) * norm.width;
    Moments own = {};
#pragma unroll
    for (int part = 0; part < kMaxJoinedInputs; ++part) add_share(own, norm.tables[part], tile, start, end, team);
    const Moments total = team_total(own, team, scales.of_warps);
    const double mean = total.sum * norm.value_share;
    const double gain = rsqrt(fmax(total.square * norm.value_share - mean * mean, 0.0) + norm.epsilon);
#pragma unroll 1
    for (int channel = start + (threadIdx.x & (team - 1)); channel < end; channel += team) {
      scales.factors[channel] = gain * norm.weight[channel];
      scales.shifts[channel] = norm.bias[channel] - mean * gain * norm.weight[channel];
    }
  }
}

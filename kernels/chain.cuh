// The epilogue that every kernel with a chain shares.
//
// A thread holds eight consecutive channels of one or more cells, in f32, so that each access to a packed tensor
// is 16 bytes wide. The stages are interpreted: all threads take the same branch, and each branch works on all of
// a thread's values, so the cost of deciding is small and several loads are in flight together.
#pragma once

#include "args.cuh"
#include "device.cuh"

constexpr int kVector = 8;
using Vector = float[kVector];

// Where a thread's values belong: a sample, or a negative number for nowhere, and a row-major cell.
struct alignas(8) Site {
  int sample, cell;
};

ATCA_DEVICE int vectors_in(int channels) { return (channels + kVector - 1) / kVector; }

ATCA_DEVICE int offset_of(const View& view, Site site, int channel) {
  return site.sample * view.sample_stride + site.cell * view.cell_stride + channel * view.channel_stride;
}

ATCA_DEVICE void load_floats(const float* source, Vector& values) {
#pragma unroll
  for (int i = 0; i < kVector; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(source + i);
    values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
  }
}

ATCA_DEVICE void load(const View& view, Site site, int channel, Vector& values) {
  const int offset = offset_of(view, site, channel);
  if (view.format == kPackedF16) {
    const uint4 pairs = *reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(view.data) + offset);
    unpack_halves(pairs.x, values[0], values[1]);
    unpack_halves(pairs.y, values[2], values[3]);
    unpack_halves(pairs.z, values[4], values[5]);
    unpack_halves(pairs.w, values[6], values[7]);
  } else if (view.format == kPackedF32) {
    load_floats(static_cast<const float*>(view.data) + offset, values);
  } else {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      values[i] =
          channel + i < view.channels ? static_cast<const float*>(view.data)[offset + i * view.channel_stride] : 0;
    }
  }
}

ATCA_DEVICE float load_one(const View& view, Site site, int channel) {
  const int offset = offset_of(view, site, channel);
  if (view.format != kPackedF16) return static_cast<const float*>(view.data)[offset];
  float value, unused;
  unpack_halves(static_cast<const uint16_t*>(view.data)[offset], value, unused);
  return value;
}

ATCA_DEVICE void store(const View& view, Site site, int channel, const Vector& values) {
  const int offset = offset_of(view, site, channel);
  float* floats = static_cast<float*>(view.data) + offset;
  if (view.format == kPlanar) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (channel + i < view.channels) floats[i * view.channel_stride] = values[i];
    }
    return;
  }
  // A convolution multiplies the padding by zero weights, so it must not be NaN or infinite.
  Vector v;
#pragma unroll
  for (int i = 0; i < kVector; ++i) v[i] = channel + i < view.channels ? values[i] : 0;
  if (view.format == kPackedF16) {
    *reinterpret_cast<uint4*>(static_cast<uint16_t*>(view.data) + offset) =
        make_uint4(pack_halves(v[0], v[1]), pack_halves(v[2], v[3]), pack_halves(v[4], v[5]), pack_halves(v[6], v[7]));
  } else {
    *reinterpret_cast<float4*>(floats) = make_float4(v[0], v[1], v[2], v[3]);
    *reinterpret_cast<float4*>(floats + 4) = make_float4(v[4], v[5], v[6], v[7]);
  }
}

// x * Phi(x), by the rational function of src/backend/cpu/gelu.rs.
ATCA_DEVICE float gelu(float x) {
  const float t = fminf(fmaxf(x, -5.5f), 5.5f), s = t * t;
  const float p =
      ((((2.2749336e-8f * s + 6.3521325e-6f) * s + 1.6882707e-4f) * s + 4.6772692e-3f) * s + 3.3852778e-2f) * s +
      0.39894224f;
  const float q =
      ((((1.1975041e-6f * s + 7.3647977e-5f) * s + 1.8844527e-3f) * s + 2.8645948e-2f) * s + 0.25152225f) * s + 1;
  return x * (0.5f + __fdividef(t * p, q));
}

template <int kCells, class Function>
ATCA_DEVICE void transform(Vector (&values)[kCells], Function function) {
#pragma unroll
  for (int cell = 0; cell < kCells; ++cell) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[cell][i] = function(values[cell][i], cell, i);
  }
}

template <int kCells>
ATCA_DEVICE void combine(const Stage& stage, const Site (&sites)[kCells], int channel, Vector (&values)[kCells]) {
  Vector operand[kCells] = {};
#pragma unroll
  for (int cell = 0; cell < kCells; ++cell) {
    if (sites[cell].sample >= 0) load(stage.view, sites[cell], channel, operand[cell]);
  }
  switch (stage.operation) {
    case kAdd:
      return transform(values, [&](float value, int cell, int i) { return value + operand[cell][i]; });
    case kSubtract:
      return transform(values, [&](float value, int cell, int i) { return value - operand[cell][i]; });
    case kSubtractFrom:
      return transform(values, [&](float value, int cell, int i) { return operand[cell][i] - value; });
    default:
      return transform(values, [&](float value, int cell, int i) { return value * operand[cell][i]; });
  }
}

template <int kCells>
ATCA_DEVICE void run_chain(const Chain& chain, const Site (&sites)[kCells], int channel, Vector (&values)[kCells]) {
#pragma unroll 1
  for (int index = 0; index < chain.length; ++index) {
    const Stage& stage = chain.stages[index];
    switch (stage.operation) {
      case kGelu:
        transform(values, [](float value, int, int) { return gelu(value); });
        break;
      case kTanh:
        transform(values, [](float value, int, int) { return tanhf(value); });
        break;
      case kSin:
        // sinf reduces large arguments in local memory, which every kernel with a chain would pay for.
        transform(values, [](float value, int, int) { return sinpif(value * 0.318309886f); });
        break;
      case kExp:
        transform(values, [](float value, int, int) { return expf(value); });
        break;
      case kLog:
        transform(values, [](float value, int, int) { return logf(value); });
        break;
      case kStore:
#pragma unroll
        for (int cell = 0; cell < kCells; ++cell) {
          if (sites[cell].sample >= 0) store(stage.view, sites[cell], channel, values[cell]);
        }
        break;
      default:
        combine(stage, sites, channel, values);
    }
  }
}

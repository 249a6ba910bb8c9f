// Loading and storing a thread's values.
//
// A thread holds eight consecutive channels of one or more cells, in f32, so that each access to a packed tensor
// is 16 bytes wide. The format is decided once for all of them, so several accesses are in flight together.
#pragma once

#include "tiles.cuh"

constexpr int kVector = 8;
using Vector = float[kVector];

// Where a thread's values belong: a sample, or a negative number for nowhere, and a row-major cell.
struct alignas(8) Site {
  int sample, cell;
};

ATCA_DEVICE Site site_in(const Tiles& tiles, Cell cell) { return {cell.sample, index_in(tiles.extent.sides, cell)}; }

ATCA_DEVICE int vectors_in(int channels) { return (channels + kVector - 1) / kVector; }

ATCA_DEVICE int offset_of(const View& view, Site site, int channel) {
  return site.sample * view.sample_stride + site.cell * view.cell_stride + channel * view.channel_stride;
}

ATCA_DEVICE void load_four(const float* source, float* values) {
  const float4 four = *reinterpret_cast<const float4*>(source);
  values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
}

ATCA_DEVICE void load_floats(const float* source, Vector& values) {
  load_four(source, values);
  load_four(source + 4, values + 4);
}

template <int kCells, class Function>
ATCA_DEVICE void transform(Vector (&values)[kCells], Function function) {
#pragma unroll
  for (int cell = 0; cell < kCells; ++cell) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[cell][i] = function(values[cell][i], cell, i);
  }
}

ATCA_DEVICE bool has_16_bits(const View& view) { return view.format == kPackedF16 || view.format == kPackedBf16; }

template <Format kFormat>
ATCA_DEVICE void unpack(uint32_t pair, float& low, float& high) {
  if constexpr (kFormat == kPackedF16) return unpack_halves(pair, low, high);
  low = __uint_as_float(pair << 16);
  high = __uint_as_float(pair & 0xffff0000);
}

template <Format kFormat, int kCells>
ATCA_DEVICE void unpack_cells(const uint4 (&pairs)[kCells], Vector (&values)[kCells]) {
#pragma unroll
  for (int cell = 0; cell < kCells; ++cell) {
    unpack<kFormat>(pairs[cell].x, values[cell][0], values[cell][1]);
    unpack<kFormat>(pairs[cell].y, values[cell][2], values[cell][3]);
    unpack<kFormat>(pairs[cell].z, values[cell][4], values[cell][5]);
    unpack<kFormat>(pairs[cell].w, values[cell][6], values[cell][7]);
  }
}

template <Format kFormat>
ATCA_DEVICE uint4 packed(const Vector& values) {
  const auto pair = [&](int i) {
    return kFormat == kPackedF16 ? pack_halves(values[i], values[i + 1]) : pack_bf16(values[i], values[i + 1]);
  };
  return make_uint4(pair(0), pair(2), pair(4), pair(6));
}

// Calls `access` with each cell that is somewhere, and the address of its first value.
template <class Element, int kCells, class Access>
ATCA_DEVICE void for_each_site(const View& view, const Site (&sites)[kCells], int channel, Access access) {
#pragma unroll
  for (int cell = 0; cell < kCells; ++cell) {
    if (sites[cell].sample >= 0) access(cell, static_cast<Element*>(view.data) + offset_of(view, sites[cell], channel));
  }
}

// Calls `access` with each cell and channel of a planar tensor that exists, and its address.
template <int kCells, class Access>
ATCA_DEVICE void for_each_planar(const View& view, const Site (&sites)[kCells], int channel, Access access) {
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    if (channel + i >= view.channels) break;
    for_each_site<float>(view, sites, channel + i, [&](int cell, float* address) { access(cell, i, address); });
  }
}

// A site that is nowhere gives zeros. All loads start before the first conversion, so that they overlap.
template <int kCells>
ATCA_DEVICE void load_cells(const View& view, const Site (&sites)[kCells], int channel, Vector (&values)[kCells]) {
  if (has_16_bits(view)) {
    uint4 pairs[kCells];
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) pairs[cell] = make_uint4(0, 0, 0, 0);
    for_each_site<uint16_t>(view, sites, channel,
                            [&](int cell, uint16_t* address) { pairs[cell] = *reinterpret_cast<uint4*>(address); });
    return view.format == kPackedF16 ? unpack_cells<kPackedF16>(pairs, values)
                                     : unpack_cells<kPackedBf16>(pairs, values);
  }
#pragma unroll
  for (int i = 0; i < kCells * kVector; ++i) values[i / kVector][i % kVector] = 0;
  if (view.format == kPackedF32) {
    for_each_site<float>(view, sites, channel, [&](int cell, float* address) { load_floats(address, values[cell]); });
  } else {
    for_each_planar(view, sites, channel, [&](int cell, int i, float* address) { values[cell][i] = *address; });
  }
}

ATCA_DEVICE void load(const View& view, Site site, int channel, Vector& values) {
  Vector one[1];
  load_cells(view, {site}, channel, one);
#pragma unroll
  for (int i = 0; i < kVector; ++i) values[i] = one[0][i];
}

ATCA_DEVICE float load_one(const View& view, Site site, int channel) {
  const int offset = offset_of(view, site, channel);
  if (!has_16_bits(view)) return static_cast<const float*>(view.data)[offset];
  const uint32_t bits = static_cast<const uint16_t*>(view.data)[offset];
  float value, unused;
  view.format == kPackedF16 ? unpack<kPackedF16>(bits, value, unused) : unpack<kPackedBf16>(bits, value, unused);
  return value;
}

template <Format kFormat, int kCells>
ATCA_DEVICE void store_packed(const View& view, const Site (&sites)[kCells], int channel,
                              const Vector (&values)[kCells]) {
  for_each_site<uint16_t>(view, sites, channel, [&](int cell, uint16_t* address) {
    *reinterpret_cast<uint4*>(address) = packed<kFormat>(values[cell]);
  });
}

// The padding becomes zero first. A convolution multiplies it by zero weights, so it must not be NaN or infinite.
template <int kCells>
ATCA_DEVICE void store_cells(const View& view, const Site (&sites)[kCells], int channel, Vector (&values)[kCells]) {
  if (view.format == kPlanar) {
    return for_each_planar(view, sites, channel, [&](int cell, int i, float* address) { *address = values[cell][i]; });
  }
  if (channel + kVector > view.channels) {
    transform(values, [&](float value, int, int i) { return channel + i < view.channels ? value : 0; });
  }
  if (view.format == kPackedF16) return store_packed<kPackedF16>(view, sites, channel, values);
  if (view.format == kPackedBf16) return store_packed<kPackedBf16>(view, sites, channel, values);
  for_each_site<float>(view, sites, channel, [&](int cell, float* address) {
    const Vector& own = values[cell];
    *reinterpret_cast<float4*>(address) = make_float4(own[0], own[1], own[2], own[3]);
    *reinterpret_cast<float4*>(address + 4) = make_float4(own[4], own[5], own[6], own[7]);
  });
}

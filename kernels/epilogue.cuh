// The epilogue that every fused kernel shares.
//
// A thread holds eight consecutive channels of one or more cells, in f32, so that each access to a packed tensor
// is 16 bytes wide. The ops are interpreted: all threads take the same branch, and each branch works on all of
// a thread's values, so the cost of deciding is small and several loads are in flight together.
#pragma once

#include "tiles.cuh"

constexpr int kVector = 8;
using Vector = float[kVector];

// The functions of one value come last, in the order of `Unary::ALL` in src/model/graph.rs.
enum Operation : uint32_t {
  kAdd,
  kSubtract,
  kSubtractFrom,
  kMultiply,
  kMask,
  kStore,
  kGelu,
  kGeluTanh,
  kLeakyRelu,
  kElu,
  kSilu,
  kSigmoid,
  kSoftplus,
  kTanh,
  kSin,
  kExp,
  kLog,
  kSqrt,
  kReciprocal,
};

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

ATCA_DEVICE bool has_16_bits(const View& view) { return view.format == kPackedF16 || view.format == kPackedBf16; }

ATCA_DEVICE void unpack(const View& view, uint32_t pair, float& low, float& high) {
  if (view.format == kPackedF16) return unpack_halves(pair, low, high);
  low = __uint_as_float(pair << 16);
  high = __uint_as_float(pair & 0xffff0000);
}

// A site that is nowhere gives zeros. All loads start before the first conversion, so that they overlap.
template <int kCells>
ATCA_DEVICE void load_cells(const View& view, const Site (&sites)[kCells], int channel, Vector (&values)[kCells]) {
  int offsets[kCells];
#pragma unroll
  for (int cell = 0; cell < kCells; ++cell) offsets[cell] = offset_of(view, sites[cell], channel);
  if (has_16_bits(view)) {
    uint4 pairs[kCells];
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      pairs[cell] = make_uint4(0, 0, 0, 0);
      if (sites[cell].sample < 0) continue;
      pairs[cell] = *reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(view.data) + offsets[cell]);
    }
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      unpack(view, pairs[cell].x, values[cell][0], values[cell][1]);
      unpack(view, pairs[cell].y, values[cell][2], values[cell][3]);
      unpack(view, pairs[cell].z, values[cell][4], values[cell][5]);
      unpack(view, pairs[cell].w, values[cell][6], values[cell][7]);
    }
    return;
  }
#pragma unroll
  for (int cell = 0; cell < kCells; ++cell) {
    const float* floats = static_cast<const float*>(view.data) + offsets[cell];
    if (sites[cell].sample >= 0 && view.format == kPackedF32) {
      load_floats(floats, values[cell]);
      continue;
    }
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      values[cell][i] = sites[cell].sample >= 0 && channel + i < view.channels ? floats[i * view.channel_stride] : 0;
    }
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
  float value, unused;
  unpack(view, static_cast<const uint16_t*>(view.data)[offset], value, unused);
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
  if (view.format == kPackedF32) {
    *reinterpret_cast<float4*>(floats) = make_float4(v[0], v[1], v[2], v[3]);
    *reinterpret_cast<float4*>(floats + 4) = make_float4(v[4], v[5], v[6], v[7]);
    return;
  }
  const auto pair = [&](int i) {
    return view.format == kPackedF16 ? pack_halves(v[i], v[i + 1]) : pack_bf16(v[i], v[i + 1]);
  };
  *reinterpret_cast<uint4*>(static_cast<uint16_t*>(view.data) + offset) =
      make_uint4(pair(0), pair(2), pair(4), pair(6));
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

// expm1f and log1pf would cost every fused kernel some registers. A series keeps small arguments accurate.
ATCA_DEVICE float exp_minus_one(float x) {
  return x > -0.1f ? x * (1 + x * (0.5f + x * (1 / 6.0f + x * (1 / 24.0f)))) : __expf(x) - 1;
}

ATCA_DEVICE float log_one_plus(float x) {
  return x < 0.04f ? x * (1 + x * (-0.5f + x * (1 / 3.0f - x * 0.25f))) : __logf(1 + x);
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
ATCA_DEVICE void combine(const EpilogueOp& op, const Site (&sites)[kCells], int channel, Vector (&values)[kCells]) {
  Vector operand[kCells];
  if (op.view.sample_stride == 0 && op.view.cell_stride == 0) {
    // A constant for each channel is the same in all cells.
    Vector constants;
    load_floats(static_cast<const float*>(op.view.data) + channel, constants);
#pragma unroll
    for (int i = 0; i < kCells * kVector; ++i) operand[i / kVector][i % kVector] = constants[i % kVector];
  } else {
    load_cells(op.view, sites, channel, operand);
  }
  switch (op.operation) {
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
ATCA_DEVICE void mask(const Patches& grid, const EpilogueOp& op, const Site (&sites)[kCells],
                      Vector (&values)[kCells]) {
  const uint32_t* depths = static_cast<const uint32_t*>(op.view.data);
  bool active[kCells];
#pragma unroll
  for (int i = 0; i < kCells; ++i) {
    Cell cell = cell_at(grid.extent, sites[i].cell);
    cell.sample = sites[i].sample;
    active[i] = cell.sample >= 0 && depths[patch_of(grid, cell)] > op.operand;
  }
  transform(values, [&](float value, int cell, int) { return active[cell] ? value : 0; });
}

// Sigmoid, SiLU and GELU's tanh form are one loop, since every fused kernel holds a copy of each loop.
template <int kCells>
ATCA_DEVICE void logistic(uint32_t operation, Vector (&values)[kCells]) {
  const float linear = operation == kGeluTanh ? 1.5957692f : 1, cubic = operation == kGeluTanh ? 0.071354814f : 0;
  transform(values, [&](float x, int, int) {
    const float t = fminf(fmaxf(x, -80), 80);
    return __fdividef(operation == kSigmoid && x == x ? 1 : x, 1 + __expf(-t * (linear + cubic * t * t)));
  });
}

template <int kCells>
ATCA_DEVICE void run_epilogue(const Epilogue& epilogue, const Site (&sites)[kCells], int channel,
                              Vector (&values)[kCells]) {
#pragma unroll 1
  for (int index = 0; index < epilogue.length; ++index) {
    const EpilogueOp& op = epilogue.ops[index];
    const float factor = __uint_as_float(op.operand);
    switch (op.operation) {
      case kGelu:
        transform(values, [](float value, int, int) { return gelu(value); });
        break;
      case kTanh:
        transform(values, [](float value, int, int) { return tanhf(value); });
        break;
      case kSin:
        // sinf reduces large arguments in local memory, which every fused kernel would pay for.
        transform(values, [](float value, int, int) { return sinpif(value * 0.318309886f); });
        break;
      case kExp:
        transform(values, [](float value, int, int) { return expf(value); });
        break;
      case kLog:
        transform(values, [](float value, int, int) { return logf(value); });
        break;
      case kLeakyRelu:
        transform(values, [&](float value, int, int) { return value < 0 ? factor * value : value; });
        break;
      case kElu:
        transform(values, [&](float value, int, int) { return value < 0 ? factor * exp_minus_one(value) : value; });
        break;
      case kSigmoid:
      case kSilu:
      case kGeluTanh:
        logistic(op.operation, values);
        break;
      case kSoftplus:
        transform(values, [](float value, int, int) { return fmaxf(value, 0) + log_one_plus(__expf(-fabsf(value))); });
        break;
      // The correctly rounded root and quotient would each call a subroutine.
      case kSqrt:
        transform(values, [](float value, int, int) { return __fdividef(1, rsqrtf(value)); });
        break;
      case kReciprocal:
        transform(values, [](float value, int, int) { return __fdividef(1, value); });
        break;
      case kMask:
        mask(epilogue.grid, op, sites, values);
        break;
      case kStore:
#pragma unroll
        for (int cell = 0; cell < kCells; ++cell) {
          if (sites[cell].sample >= 0) store(op.view, sites[cell], channel, values[cell]);
        }
        break;
      default:
        combine(op, sites, channel, values);
    }
  }
}

// Runs `main_op` and then the epilogue on each vector of channels of each listed cell.
template <class MainOp>
ATCA_DEVICE void run_on_cells(const Tiles& tiles, const Epilogue& epilogue, MainOp main_op) {
  const int vectors = vectors_in(epilogue.channels);
  for_each_index(row_count(tiles) * vectors, [&](int index) {
    const Cell cell = locate(tiles, index / vectors);
    if (cell.sample < 0) return;
    const int channel = index % vectors * kVector;
    const Site sites[1] = {site_in(tiles, cell)};
    Vector values[1] = {};
    main_op(cell, sites[0], channel, values[0]);
    run_epilogue(epilogue, sites, channel, values);
  });
}

// The epilogue that every fused kernel shares.
//
// The ops are interpreted. All threads take the same branch, and each branch works on all of a thread's values, so the
// cost of deciding is small.
#pragma once

#include "values.cuh"

// The functions of one value come last, in the order of `Unary::ALL` in src/model/graph.rs.
enum Operation : uint32_t {
  kAdd,
  kSubtract,
  kSubtractFrom,
  kMin,
  kMax,
  kMultiply,
  kMask,
  kQuickGelu,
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

// For values that are rounded to 16 bits next: x times a logistic function of a quintic, within 2.6e-5 of GELU.
ATCA_DEVICE float quick_gelu(float x) {
  const float s = fminf(x * x, 50);
  return x * quick_reciprocal(1 + quick_exp2(x * ((1.0142631e-3f * s - 0.10677572f) * s - 2.3011213f)));
}

// expm1f and log1pf would cost every fused kernel some registers. A series keeps small arguments accurate.
ATCA_DEVICE float exp_minus_one(float x) {
  return x > -0.1f ? x * (1 + x * (0.5f + x * (1 / 6.0f + x * (1 / 24.0f)))) : __expf(x) - 1;
}

ATCA_DEVICE float log_one_plus(float x) {
  return x < 0.04f ? x * (1 + x * (-0.5f + x * (1 / 3.0f - x * 0.25f))) : __logf(1 + x);
}

template <int kCells>
ATCA_DEVICE void combine_values(uint32_t operation, Vector (&values)[kCells], const Vector (&operand)[kCells]) {
  switch (operation) {
    case kAdd:
      return transform(values, [&](float value, int cell, int i) { return value + operand[cell][i]; });
    case kSubtract:
      return transform(values, [&](float value, int cell, int i) { return value - operand[cell][i]; });
    case kSubtractFrom:
      return transform(values, [&](float value, int cell, int i) { return operand[cell][i] - value; });
    case kMin:
      return transform(values, [&](float value, int cell, int i) { return min_or_nan(value, operand[cell][i]); });
    case kMax:
      return transform(values, [&](float value, int cell, int i) { return max_or_nan(value, operand[cell][i]); });
    default:
      return transform(values, [&](float value, int cell, int i) { return value * operand[cell][i]; });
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
  combine_values(op.operation, values, operand);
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

// Applies an op that is a function of one value.
template <int kCells>
ATCA_DEVICE void activate(const EpilogueOp& op, Vector (&values)[kCells]) {
  const float factor = __uint_as_float(op.operand);
  switch (op.operation) {
    case kQuickGelu:
      return transform(values, [](float value, int, int) { return quick_gelu(value); });
    case kGelu:
      return transform(values, [](float value, int, int) { return gelu(value); });
    case kTanh:
      return transform(values, [](float value, int, int) { return tanhf(value); });
    case kSin:
      // sinf reduces large arguments in local memory, which every fused kernel would pay for.
      return transform(values, [](float value, int, int) { return sinpif(value * 0.318309886f); });
    case kExp:
      return transform(values, [](float value, int, int) { return expf(value); });
    case kLog:
      return transform(values, [](float value, int, int) { return logf(value); });
    case kLeakyRelu:
      return transform(values, [&](float value, int, int) { return value < 0 ? factor * value : value; });
    case kElu:
      return transform(values,
                       [&](float value, int, int) { return value < 0 ? factor * exp_minus_one(value) : value; });
    case kSigmoid:
    case kSilu:
    case kGeluTanh:
      return logistic(op.operation, values);
    case kSoftplus:
      return transform(values, [](float x, int, int) { return fmaxf(x, 0) + log_one_plus(__expf(-fabsf(x))); });
    // The correctly rounded root and quotient would each call a subroutine.
    case kSqrt:
      return transform(values, [](float value, int, int) { return __fdividef(1, rsqrtf(value)); });
    case kReciprocal:
      return transform(values, [](float value, int, int) { return __fdividef(1, value); });
  }
}

// Applies any op but a mask.
template <int kCells>
ATCA_DEVICE void apply(const EpilogueOp& op, const Site (&sites)[kCells], int channel, Vector (&values)[kCells]) {
  if (op.operation == kStore) return store_cells(op.view, sites, channel, values);
  if (op.operation <= kMultiply) return combine(op, sites, channel, values);
  activate(op, values);
}

template <int kCells>
ATCA_DEVICE void run_epilogue(const Epilogue& epilogue, const Site (&sites)[kCells], int channel,
                              Vector (&values)[kCells]) {
#pragma unroll 1
  for (int index = 0; index < epilogue.length; ++index) {
    const EpilogueOp& op = epilogue.ops[index];
    op.operation == kMask ? mask(epilogue.grid, op, sites, values) : apply(op, sites, channel, values);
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

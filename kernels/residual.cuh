// The equations' residuals and their adjoints at one cell: the stencils of src/physics/residual.rs.
#pragma once

#include "tiles.cuh"

constexpr float kMinCoefficient = 1e-12f, kMinDepth = 1e-3f;
// The cells that a difference of the eighth order reads on each side.
constexpr int kWideReach = 4;

// Indices count from the start of the batch. Every loop over an axis or a channel is unrolled, so that the small
// arrays stay in registers.
struct Stencil {
  const StencilArgs& args;
  bool is_trial;  // whether `after` is read as if it had moved by `length` against the gradient
  float length, parameter;
  int area, own;
  int rows[3], columns[3];  // the offsets of the line before the cell, its own, and the one after

  ATCA_DEVICE Stencil(const StencilArgs& args, Cell cell, bool is_trial = false, float length = 0)
      : args(args), is_trial(is_trial), length(length), parameter(args.parameter[cell.sample]) {
    const int height = args.grid.extent.sides[1];
    const int width = args.grid.extent.sides[2];
    area = height * width;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      rows[i] = cell.sample * args.channels * area + neighbour(cell.at[1], i - 1, height, args.periodic) * width;
      columns[i] = neighbour(cell.at[2], i - 1, width, args.periodic);
    }
    own = rows[1] + columns[1];
  }

  // The cell before (0) or after (2) this one.
  ATCA_DEVICE int along(int axis, int side) const {
    return axis == 0 ? rows[side] + columns[1] : rows[1] + columns[side];
  }

  ATCA_DEVICE float after(int i) const { return is_trial ? args.after[i] - length * args.gradient[i] : args.after[i]; }
  ATCA_DEVICE float middle(int i) const { return 0.5f * (args.before[i] + after(i)); }
  ATCA_DEVICE float stream(int i) const {
    return is_trial ? args.stream[i] - 0.5f * length * args.potential[i] : args.stream[i];
  }
  ATCA_DEVICE float forward(int i, float rate) const { return after(i) - args.before[i] + args.dt * rate; }
  ATCA_DEVICE float backward(int i, float adjoint) const { return args.residual[i] + 0.5f * args.dt * adjoint; }

  // A wall mirrors a field, and changes its sign if it is odd.
  template <class Field>
  ATCA_DEVICE float beside(int axis, int side, bool odd, Field field) const {
    const float value = field(along(axis, side));
    return odd && along(axis, side) == own ? -value : value;
  }

  template <class Field>
  ATCA_DEVICE float slope(int axis, bool odd, Field field) const {
    return (beside(axis, 2, odd, field) - beside(axis, 0, odd, field)) * args.density[axis] * 0.5f;
  }

  template <class Field>
  ATCA_DEVICE float curvature(int axis, Field field) const {
    const float centre = field(own), density = args.density[axis];
    return ((field(along(axis, 2)) - centre) - (centre - field(along(axis, 0)))) * density * density;
  }

  // Sums a term of the two cells at each distance along a periodic line, by that distance's weight.
  template <class Term>
  ATCA_DEVICE float wide_sum(const float (&weights)[kWideReach], Term term) const {
    int low = columns[1], high = columns[1];
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kWideReach; ++i) {
      low = neighbour(low, -1, area, true);
      high = neighbour(high, 1, area, true);
      sum += term(rows[1] + low, rows[1] + high) * weights[i];
    }
    return sum;
  }

  template <class Field>
  ATCA_DEVICE float wide_slope(Field field) const {
    const float weights[kWideReach] = {4.0f / 5, -1.0f / 5, 4.0f / 105, -1.0f / 280};
    return wide_sum(weights, [&](int low, int high) { return field(high) - field(low); }) * args.density[1];
  }

  template <class Field>
  ATCA_DEVICE float wide_curvature(Field field) const {
    const float weights[kWideReach] = {8.0f / 5, -1.0f / 5, 8.0f / 315, -1.0f / 560};
    const float centre = field(own), density = args.density[1];
    const auto term = [&](int low, int high) { return (field(high) - centre) - (centre - field(low)); };
    return wide_sum(weights, term) * density * density;
  }

  template <class Field>
  ATCA_DEVICE float laplacian(Field field) const {
    return curvature(0, field) + curvature(1, field);
  }

  // Arakawa's form of p_x q_y - p_y q_x.
  template <class P, class Q>
  ATCA_DEVICE float jacobian(P p, Q q) const {
    const int ring[8] = {rows[2] + columns[1], rows[2] + columns[2], rows[1] + columns[2], rows[0] + columns[2],
                         rows[0] + columns[1], rows[0] + columns[0], rows[1] + columns[0], rows[2] + columns[0]};
    float qs[8], sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) qs[i] = q(ring[i]);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sum += p(ring[i]) * (qs[(i + 1) % 8] - qs[(i + 7) % 8] + (i % 2 == 0 ? qs[(i + 2) % 8] - qs[(i + 6) % 8] : 0));
    }
    return sum * args.density[0] * args.density[1] * (1.0f / 12);
  }

  template <class Field>
  ATCA_DEVICE float darcy(Field pressure, float source) const {
    const float a = fmaxf(args.before[own], kMinCoefficient);
    float sum = -source;
#pragma unroll
    for (int face = 0; face < 4; ++face) {
      const int axis = face / 2, side = face % 2 * 2;
      const float other = fmaxf(args.before[along(axis, side)], kMinCoefficient), density = args.density[axis];
      sum += 2 * a * other / (a + other) * (pressure(own) - beside(axis, side, true, pressure)) * density * density;
    }
    return sum / (args.density[0] * args.density[1]);
  }

  ATCA_DEVICE float momentum(int axis, int i) const { return middle(i + (1 + axis) * area); }
  ATCA_DEVICE float velocity(int axis, int i) const { return momentum(axis, i) / fmaxf(middle(i), kMinDepth); }

  ATCA_DEVICE float surface_slope(int axis) const {
    return slope(axis, false, [&](int i) { return middle(i) + args.before[i + 3 * area]; });
  }

  template <class Emit>
  ATCA_DEVICE void water_residual(Emit emit) const {
    const auto outflow = [&](int axis) { return slope(axis, true, [&](int i) { return momentum(axis, i); }); };
    emit(own, forward(own, outflow(0) + outflow(1)));
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      const auto flux = [&](int axis) {
        return slope(axis, axis != k, [&](int i) { return momentum(k, i) * velocity(axis, i); });
      };
      const int index = own + (1 + k) * area;
      emit(index, forward(index, flux(0) + flux(1) + parameter * middle(own) * surface_slope(k)));
    }
    emit(own + 3 * area, forward(own + 3 * area, 0));
  }

  template <class Emit>
  ATCA_DEVICE void water_gradient(Emit emit) const {
    const auto r = [&](int channel, int i) { return args.residual[i + channel * area]; };
    const auto strain = [&](int k, int axis) { return slope(axis, axis == k, [&](int i) { return r(1 + k, i); }); };
    const float speeds[2] = {velocity(0, own), velocity(1, own)}, shear = strain(0, 1) + strain(1, 0);
    float inertia = 0, weight = 0;
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      const float carried = 2 * speeds[k] * strain(k, k) + speeds[1 - k] * shear;
      const int index = own + (1 + k) * area;
      emit(index, backward(index, -slope(k, false, [&](int i) { return r(0, i); }) - carried));
      inertia += 0.5f * speeds[k] * carried;
      weight += r(1 + k, own) * surface_slope(k) - slope(k, true, [&](int i) { return middle(i) * r(1 + k, i); });
    }
    emit(own, backward(own, (middle(own) > kMinDepth ? inertia : 0) + parameter * weight));
    emit(own + 3 * area, backward(own + 3 * area, 0));
  }

  // Gives `emit` the index and the value of each channel.
  template <class Emit>
  ATCA_DEVICE void evaluate(uint32_t pass, Emit emit) const {
    const auto m = [&](int i) { return middle(i); };
    const auto r = [&](int i) { return args.residual[i]; };
    const auto psi = [&](int i) { return stream(i); };
    if (pass == kMidpoint) return emit(own, middle(own));
    if (pass == kSensitivity) return emit(own, jacobian(r, m));
    const bool is_residual = pass == kResidual;
    switch (Equation(args.equation)) {
      case kBurgers: {
        if (!is_residual)
          return emit(own, backward(own, -middle(own) * slope(1, false, r) - parameter * curvature(1, r)));
        const float left = middle(along(1, 0)), right = middle(along(1, 2));
        return emit(
            own, forward(own, (right - left) * (right + left) * args.density[1] * 0.25f - parameter * curvature(1, m)));
      }
      case kWideBurgers: {
        if (!is_residual) return emit(own, backward(own, -middle(own) * wide_slope(r) - parameter * wide_curvature(r)));
        const float advection = wide_slope([&](int i) { return middle(i) * middle(i); }) * 0.5f;
        return emit(own, forward(own, advection - parameter * wide_curvature(m)));
      }
      case kDarcy:
        return emit(own, is_residual ? darcy([&](int i) { return after(i); }, parameter) : darcy(r, 0));
      case kNavierStokes:
        if (is_residual) return emit(own, forward(own, jacobian(m, psi) - laplacian(m) / parameter));
        return emit(own, backward(own, jacobian(psi, r) + args.potential[own] - laplacian(r) / parameter));
      case kShallowWater:
        return is_residual ? water_residual(emit) : water_gradient(emit);
    }
  }
};

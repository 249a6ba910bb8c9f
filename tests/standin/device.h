// Host bodies for all that kernels/device.cuh takes from the hardware, and for the CUDA built-ins that kernels use.
#pragma once

#include <math.h>

#include <algorithm>
#include <cstdint>

#include "machine.h"

#define ATCA_DEVICE inline __attribute__((always_inline))

#define ATCA_KERNEL(name, Args, threads)                                                                         \
  static_assert(sizeof(Args) <= 4096, "the arguments of a launch are limited to 4 KiB");                         \
  static void kernel_##name(const Args& args);                                                                   \
  static const bool registered_##name = standin::register_kernel(                                                \
      {#name, [](const void* args) { kernel_##name(*static_cast<const Args*>(args)); }, sizeof(Args), threads}); \
  static void kernel_##name(const Args& args)

#define ATCA_KERNEL_WITH_ROOM(name, Args, threads, blocks) ATCA_KERNEL(name, Args, threads)

#define threadIdx standin::position.thread
#define blockIdx standin::position.block
#define gridDim standin::position.grid

// nvcc moves a vector with one access, which must be aligned. g++ would split it and hide that.
template <class Vector>
ATCA_DEVICE void move_whole(Vector* target, const Vector* source) {
  typedef uint32_t Bits __attribute__((vector_size(sizeof(Vector))));
  *reinterpret_cast<volatile Bits*>(target) = *reinterpret_cast<const volatile Bits*>(source);
}

template <class T>
struct alignas(2 * sizeof(T)) Two {
  T x, y;
  Two() = default;
  ATCA_DEVICE Two(T x, T y) : x(x), y(y) {}
  ATCA_DEVICE Two(const Two& other) { move_whole(this, &other); }
  ATCA_DEVICE void operator=(const Two& other) { move_whole(this, &other); }
};

template <class T>
struct alignas(4 * sizeof(T)) Four {
  T x, y, z, w;
  Four() = default;
  ATCA_DEVICE Four(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}
  ATCA_DEVICE Four(const Four& other) { move_whole(this, &other); }
  ATCA_DEVICE void operator=(const Four& other) { move_whole(this, &other); }
};

using int2 = Two<int>;
using uint2 = Two<uint32_t>;
using float2 = Two<float>;
using float4 = Four<float>;
using uint4 = Four<uint32_t>;
using make_uint2 = uint2;
using make_float2 = float2;
using make_float4 = float4;
using make_uint4 = uint4;

using standin::commit_copies;
using standin::copy_async;
using standin::increment_shared;
using standin::load_matrices;
using standin::load_transposed;
using standin::shared_memory;
using std::max;
using std::min;

ATCA_DEVICE void bring_into_cache(const void*) {}

template <int kPending>
ATCA_DEVICE void wait_for_copies() {
  standin::wait_for_copies(kPending);
}

template <bool kBf16>
ATCA_DEVICE void multiply_accumulate(float* sum, const uint32_t* a, uint32_t b0, uint32_t b1) {
  standin::multiply_accumulate(kBf16, sum, a, b0, b1);
}

ATCA_DEVICE uint32_t pack_bf16(float low, float high) {
  const auto nearest = [](float value) {
    const uint32_t bits = __builtin_bit_cast(uint32_t, value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return nearest(low) | nearest(high) << 16;
}

ATCA_DEVICE uint32_t pack_halves(float low, float high) {
  return __builtin_bit_cast(uint16_t, _Float16(low)) | uint32_t(__builtin_bit_cast(uint16_t, _Float16(high))) << 16;
}

ATCA_DEVICE void unpack_halves(uint32_t pair, float& low, float& high) {
  low = __builtin_bit_cast(_Float16, uint16_t(pair));
  high = __builtin_bit_cast(_Float16, uint16_t(pair >> 16));
}

// Applies a function to the low halves of some pairs and to the high ones, and rounds each result once.
template <class Function, class... Pairs>
ATCA_DEVICE uint32_t on_halves(Function function, Pairs... pairs) {
  const auto half = [&](int shift) -> uint32_t {
    const double exact = function(double(float(__builtin_bit_cast(_Float16, uint16_t(pairs >> shift))))...);
    return __builtin_bit_cast(uint16_t, _Float16(exact)) << shift;
  };
  return half(0) | half(16);
}

ATCA_DEVICE uint32_t multiply_halves(uint32_t a, uint32_t b) {
  return on_halves([](double x, double y) { return x * y; }, a, b);
}

ATCA_DEVICE uint32_t multiply_add_halves(uint32_t a, uint32_t b, uint32_t c) {
  return on_halves([](double x, double y, double z) { return x * y + z; }, a, b, c);
}

ATCA_DEVICE uint32_t tanh_halves(uint32_t pair) {
  return on_halves([](double x) { return tanh(x); }, pair);
}

template <int kCount>
struct alignas(4 * kCount) WholeRun {
  float values[kCount];
};

template <int kCount>
ATCA_DEVICE void load_if(bool condition, float (&values)[kCount], const float* source) {
  if (condition)
    move_whole(reinterpret_cast<WholeRun<kCount>*>(values), reinterpret_cast<const WholeRun<kCount>*>(source));
}

template <int kCount>
ATCA_DEVICE void store_if(bool condition, float* target, const float (&values)[kCount]) {
  if (condition)
    move_whole(reinterpret_cast<WholeRun<kCount>*>(target), reinterpret_cast<const WholeRun<kCount>*>(values));
}

ATCA_DEVICE void meet_from_any_branch() { standin::barrier(false); }

ATCA_DEVICE float quick_exp2(float x) { return exp2f(x); }
ATCA_DEVICE float quick_reciprocal(float x) { return 1 / x; }

ATCA_DEVICE float min_or_nan(float a, float b) { return a != a || b != b ? NAN : fminf(a, b); }
ATCA_DEVICE float max_or_nan(float a, float b) { return a != a || b != b ? NAN : fmaxf(a, b); }

ATCA_DEVICE uint32_t warp_ballot(bool vote) { return standin::ballot(vote); }
ATCA_DEVICE uint32_t warp_read(uint32_t value, int lane) { return standin::shuffle(value, lane); }

ATCA_DEVICE double warp_read_double(double value, int lane) {
  const uint64_t bits = __builtin_bit_cast(uint64_t, value), low = warp_read(bits, lane);
  return __builtin_bit_cast(double, uint64_t(warp_read(bits >> 32, lane)) << 32 | low);
}

ATCA_DEVICE bool is_last_block(uint32_t* counter) {
  standin::barrier(false);
  return standin::barrier(threadIdx.x == 0 && standin::arrive_last(counter));
}

ATCA_DEVICE void __syncthreads() { standin::barrier(false); }
ATCA_DEVICE int __syncthreads_or(bool vote) { return standin::barrier(vote); }
ATCA_DEVICE int __popc(uint32_t bits) { return __builtin_popcount(bits); }
ATCA_DEVICE uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t(a) * b >> 32; }
ATCA_DEVICE uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
ATCA_DEVICE float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
ATCA_DEVICE float __fdividef(float a, float b) { return a / b; }
ATCA_DEVICE float __fdiv_rn(float a, float b) { return a / b; }
ATCA_DEVICE double rsqrt(double value) { return 1 / sqrt(value); }
ATCA_DEVICE float rsqrtf(float value) { return 1 / sqrtf(value); }

// The C library declares functions of these names, but does not export them.
#define __expf expf
#define __logf logf

// Only recent C libraries have these two.
#define sinpif(turns) float(sin(M_PI * (turns)))
#define cospif(turns) float(cos(M_PI * (turns)))

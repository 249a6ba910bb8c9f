// All that the kernels take from the hardware: inline PTX, warp collectives, and how a kernel is declared.
// tests/standin/device.h gives each of these a host body, so the same kernels also run without a GPU.
#pragma once

#include <cstdint>

#ifndef __CUDACC__
#include "standin/device.h"
#else

#define ATCA_DEVICE __device__ __forceinline__

// A kernel takes one struct, `args`, which stays in constant memory even where it is indexed at run time.
// Its registers leave room for `blocks` blocks on a multiprocessor.
#define ATCA_KERNEL_WITH_ROOM(name, Args, threads, blocks) \
  extern "C" __global__ void __launch_bounds__(threads, blocks) name(const __grid_constant__ Args args)

// Asking for just two blocks keeps the compiler from spilling to fit more.
#define ATCA_KERNEL(name, Args, threads) ATCA_KERNEL_WITH_ROOM(name, Args, threads, 2)

ATCA_DEVICE char* shared_memory() {
  extern __shared__ __align__(128) char dynamic_shared[];
  return dynamic_shared;
}

ATCA_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a copy of 16 bytes from global to shared memory. Unless `real`, it reads nothing and writes zeros.
ATCA_DEVICE void copy_async(void* target, const void* source, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
               "l"(__cvta_generic_to_global(source)), "r"(real ? 16 : 0)
               : "memory");
}

// Starts to bring a sector into the L1 cache.
ATCA_DEVICE void bring_into_cache(const void* source) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(source)));
}

ATCA_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `kPending` of this thread's committed groups are in flight.
template <int kPending>
ATCA_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four 8x8 matrices of halves. Lane 8j + r gives the address of row r of matrix j.
ATCA_DEVICE void load_matrices(uint32_t (&fragment)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same, with each matrix transposed.
ATCA_DEVICE void load_transposed(uint32_t (&fragment)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(shared_address(row))
               : "memory");
}

#define ATCA_MMA(type)                                                                \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// sum (16x8, f32) += a (16x16) * b (16x8), across a warp, in f16 or bf16.
template <bool kBf16>
ATCA_DEVICE void multiply_accumulate(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (kBf16) {
    ATCA_MMA("bf16");
  } else {
    ATCA_MMA("f16");
  }
}

// Rounds to the nearest halves. `low` is the one at the lower address.
ATCA_DEVICE uint32_t pack_halves(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

ATCA_DEVICE uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

ATCA_DEVICE void unpack_halves(uint32_t pair, float& low, float& high) {
  asm("{ .reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
      : "=f"(low), "=f"(high)
      : "r"(pair));
}

ATCA_DEVICE uint32_t multiply_halves(uint32_t a, uint32_t b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

ATCA_DEVICE uint32_t multiply_add_halves(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Each is within about 2^-11.
ATCA_DEVICE uint32_t tanh_halves(uint32_t pair) {
  asm("tanh.approx.f16x2 %0, %0;" : "+r"(pair));
  return pair;
}

// An access to an aligned run of floats in global memory, under a predicate. A branch would split the code round it,
// which the compiler could then not interleave.
#define ATCA_IF(operand) "{ .reg .pred p; setp.ne.u32 p, %" #operand ", 0; @p "

template <int kCount>
ATCA_DEVICE void load_if(bool condition, float (&values)[kCount], const float* source) {
  const uint32_t flag = condition;
  if constexpr (kCount == 1) {
    asm volatile(ATCA_IF(1) "ld.global.f32 %0, [%2]; }" : "+f"(values[0]) : "r"(flag), "l"(source));
  } else if constexpr (kCount == 2) {
    asm volatile(ATCA_IF(2) "ld.global.v2.f32 {%0, %1}, [%3]; }"
                 : "+f"(values[0]), "+f"(values[1])
                 : "r"(flag), "l"(source));
  } else {
    asm volatile(ATCA_IF(4) "ld.global.v4.f32 {%0, %1, %2, %3}, [%5]; }"
                 : "+f"(values[0]), "+f"(values[1]), "+f"(values[2]), "+f"(values[3])
                 : "r"(flag), "l"(source));
  }
}

template <int kCount>
ATCA_DEVICE void store_if(bool condition, float* target, const float (&values)[kCount]) {
  const uint32_t flag = condition;
  if constexpr (kCount == 1) {
    asm volatile(ATCA_IF(0) "st.global.f32 [%1], %2; }" ::"r"(flag), "l"(target), "f"(values[0]));
  } else if constexpr (kCount == 2) {
    asm volatile(ATCA_IF(0) "st.global.v2.f32 [%1], {%2, %3}; }" ::"r"(flag), "l"(target), "f"(values[0]),
                 "f"(values[1]));
  } else {
    asm volatile(ATCA_IF(0) "st.global.v4.f32 [%1], {%2, %3, %4, %5}; }" ::"r"(flag), "l"(target), "f"(values[0]),
                 "f"(values[1]), "f"(values[2]), "f"(values[3]));
  }
}

// A barrier of the whole block, whose warps may each reach it at a different place in the code.
ATCA_DEVICE void meet_from_any_branch() { asm volatile("bar.sync 0;" ::: "memory"); }

// One instruction each, with no handling of denormals.
ATCA_DEVICE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

ATCA_DEVICE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Unlike fminf and fmaxf, these keep a NaN.
ATCA_DEVICE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

ATCA_DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

ATCA_DEVICE uint32_t warp_ballot(bool vote) { return __ballot_sync(0xffffffff, vote); }

ATCA_DEVICE uint32_t warp_read(uint32_t value, int lane) { return __shfl_sync(0xffffffff, value, lane); }

ATCA_DEVICE double warp_read_double(double value, int lane) { return __shfl_sync(0xffffffff, value, lane); }

// A barrier, which returns true in the launch's last block to reach it. That block sees all that the others wrote
// before they did. The counter starts at zero, and ends there.
ATCA_DEVICE bool is_last_block(uint32_t* counter) {
  __syncthreads();
  bool last = false;
  // The barriers extend one thread's fences to its block, and a fence in every warp would take microseconds.
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(counter, gridDim.x - 1) == gridDim.x - 1;
    __threadfence();
  }
  return __syncthreads_or(last);
}

ATCA_DEVICE void increment_shared(uint32_t* counter) { atomicAdd(counter, 1u); }

#endif

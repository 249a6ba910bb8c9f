// The instructions that a warp runs together, with the fragment layouts of the PTX manual.
// Below, g is lane / 4 and t is lane % 4.

#include "machine.h"

namespace standin {
namespace {

template <class Operand, void (*kInstruction)(Operand* const*)>
void together(Operand& operand) {
  meet([](void* const* lanes) { kInstruction(reinterpret_cast<Operand* const*>(lanes)); }, &operand);
}

struct Rows {
  uint32_t* fragment;
  const void* row;
};

// Register j is word t of the row that lane 8j + g addresses.
void run_load(Rows* const* lanes) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int j = 0; j < 4; ++j) {
      lanes[lane]->fragment[j] = static_cast<const uint32_t*>(lanes[8 * j + lane / 4]->row)[lane % 4];
    }
  }
}

// Half h of register j is element g of the row that lane 8j + 2t + h addresses.
void run_transposed_load(Rows* const* lanes) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int j = 0; j < 4; ++j) {
      const auto half = [&](int h) {
        return static_cast<const uint16_t*>(lanes[8 * j + lane % 4 * 2 + h]->row)[lane / 4];
      };
      lanes[lane]->fragment[j] = half(0) | uint32_t(half(1)) << 16;
    }
  }
}

struct Product {
  float* sum;
  uint32_t a[4], b[2];
};

// A row of the product.
typedef float Eight __attribute__((vector_size(8 * sizeof(float))));

template <bool kBf16>
float widen(uint32_t pair, int half) {
  const uint16_t bits = pair >> 16 * half;
  return kBf16 ? __builtin_bit_cast(float, uint32_t(bits) << 16) : float(__builtin_bit_cast(_Float16, bits));
}

// Tensor cores round their sums toward zero.
float truncated(double value) {
  constexpr uint64_t kBitsPastFloat = (1 << 29) - 1;
  return __builtin_bit_cast(double, __builtin_bit_cast(uint64_t, value) & ~kBitsPastFloat);
}

template <bool kBf16>
void run_product(Product* const* lanes) {
  float a[16][16];
  Eight b[16], sums[16] = {};
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const int g = lane / 4, t = lane % 4;
    for (int half = 0; half < 2; ++half) {
      for (int i = 0; i < 4; ++i)
        a[g + 8 * (i & 1)][2 * t + half + 8 * (i >> 1)] = widen<kBf16>(lanes[lane]->a[i], half);
      for (int i = 0; i < 2; ++i) b[2 * t + half + 8 * i][g] = widen<kBf16>(lanes[lane]->b[i], half);
    }
  }
  for (int k = 0; k < 16; ++k) {
    for (int m = 0; m < 16; ++m) sums[m] += a[m][k] * b[k];
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int i = 0; i < 4; ++i) {
      float& sum = lanes[lane]->sum[i];
      sum = truncated(double(sum) + sums[lane / 4 + 8 * (i >> 1)][2 * (lane % 4) + (i & 1)]);
    }
  }
}

struct Exchange {
  uint32_t given;
  int from;
  uint32_t taken;
};

void run_ballot(Exchange* const* lanes) {
  uint32_t votes = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) votes |= lanes[lane]->given << lane;
  for (int lane = 0; lane < kWarpSize; ++lane) lanes[lane]->taken = votes;
}

void run_shuffle(Exchange* const* lanes) {
  for (int lane = 0; lane < kWarpSize; ++lane) lanes[lane]->taken = lanes[lanes[lane]->from]->given;
}

}  // namespace

void load_matrices(uint32_t* fragment, const void* row) {
  read_matrix_row(row, __builtin_return_address(0));
  Rows operand = {fragment, row};
  together<Rows, run_load>(operand);
}

void load_transposed(uint32_t* fragment, const void* row) {
  read_matrix_row(row, __builtin_return_address(0));
  Rows operand = {fragment, row};
  together<Rows, run_transposed_load>(operand);
}

void multiply_accumulate(bool bf16, float* sum, const uint32_t* a, uint32_t b0, uint32_t b1) {
  Product operand = {sum, {a[0], a[1], a[2], a[3]}, {b0, b1}};
  bf16 ? together<Product, run_product<true>>(operand) : together<Product, run_product<false>>(operand);
}

uint32_t ballot(bool vote) {
  Exchange operand = {vote, 0, 0};
  together<Exchange, run_ballot>(operand);
  return operand.taken;
}

uint32_t shuffle(uint32_t value, int lane) {
  if (lane < 0 || lane >= kWarpSize) fault("reads from a lane that does not exist");
  Exchange operand = {value, lane, 0};
  together<Exchange, run_shuffle>(operand);
  return operand.taken;
}

}  // namespace standin

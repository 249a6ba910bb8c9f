// The generator of src/random.rs: Philox 4x32-10.
#pragma once

#include "args.cuh"
#include "device.cuh"

// Two numbers strictly between 0 and 1, for a counter that ends in the time and the sample.
ATCA_DEVICE float2 draw_two(const Control& control, uint32_t a, uint32_t b, int sample) {
  uint32_t c = control.time, d = control.first_sample + sample;
#pragma unroll
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t(0xD2511F53u) * a, second = uint64_t(0xCD9E8D57u) * c;
    a = uint32_t(second >> 32) ^ b ^ (control.seed[0] + round * 0x9E3779B9u);
    c = uint32_t(first >> 32) ^ d ^ (control.seed[1] + round * 0xBB67AE85u);
    b = uint32_t(second);
    d = uint32_t(first);
  }
  const auto unit = [](uint32_t word) { return (float(word >> 9) + 0.5f) / (1 << 23); };
  return make_float2(unit(a), unit(b));
}

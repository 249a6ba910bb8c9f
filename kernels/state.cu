// What a sample keeps from one step of a recurrence, or one frame of a rollout, to the next.
//
// A block takes each sample, and reads its values once. Shared memory: a double for each warp. At small batches both
// kernels are bound by latency.

#include "epilogue.cuh"
#include "sums.cuh"

// See Settle in src/compile/program/depth.rs.
ATCA_KERNEL(settle, SettleArgs, kBlockThreads) {
  const int sample = blockIdx.x, vectors = vectors_in(args.latent.channels);
  const bool starts = !args.latent.data;
  if (!starts && !args.running[sample]) return;
  float own_moved = 0, own_size = 0;
  for (int index = threadIdx.x; index < args.cells * vectors; index += kBlockThreads) {
    const Site site = {sample, index / vectors};
    Vector before, next[1];
    const Vector& after = next[0];
    load(args.latent, site, index % vectors * kVector, before);
    load_cells(args.next, {site}, index % vectors * kVector, next);
    store_cells(args.latent, {site}, index % vectors * kVector, next);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      own_moved = fmaf(after[i] - before[i], after[i] - before[i], own_moved);
      own_size = fmaf(after[i], after[i], own_size);
    }
  }
  const double moved = block_sum(own_moved), size = block_sum(own_size);
  if (threadIdx.x > 0) return;
  const float change = moved == 0 ? 0 : sqrtf(float(moved / size));
  const bool runs = starts || change > args.control->tolerance;
  args.running[sample] = runs;
  args.change[sample] = change;
  args.steps[sample] = starts ? 0 : args.steps[sample] + 1;
  args.status[sample] = runs ? kOutOfReach : kAllocated;
}

// See src/adapt/carry.rs.
ATCA_KERNEL(carry, CarryArgs, kBlockThreads) {
  const Control control = *args.control;
  const int sample = blockIdx.x, first = sample * args.levels * args.patches;
  double own = 0;
  for (int index = threadIdx.x; index < args.levels * args.patches; index += kBlockThreads) {
    float value = args.fresh[first + index];
    if (control.time > 0 && control.carry > 0) {
      value = (1.0 - control.carry) * value + double(control.carry) * args.difficulty[first + index];
    }
    args.difficulty[first + index] = value;
    if (index < args.patches) own += value;
  }
  const double weight = block_sum(own);
  if (threadIdx.x > 0) return;
  args.allowances[sample] = control.steps;
  if (control.frames == 0) return;

  const double remaining = control.time == 0 ? control.steps * control.frames : args.remaining[sample];
  const double total = (control.time == 0 ? 0 : args.totals[sample]) + weight;
  const double later = control.frames - control.time - 1, most = args.patches * args.max_depth;
  const double expected = weight + later * total / (control.time + 1);
  const double share = expected > 0 ? weight / expected : 1 / (later + 1);
  const double steps = fmin(fmax(round(remaining * share), fmax(remaining - later * most, 0.0)), fmin(most, remaining));
  args.allowances[sample] = steps;
  args.remaining[sample] = remaining - steps;
  args.totals[sample] = total;
}

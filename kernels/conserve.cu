// Restores conserved sums. src/compile/program/conserve.rs defines the result.
//
// A block takes one slice of a sample's cells. `total_sums` writes its totals of each sum. In `spread_sums`, every
// block adds up those of its sample in a fixed order, and moves its own cells. Both are bound by memory. Shared memory:
// a double for each warp.

#include "sums.cuh"
#include "values.cuh"

// One sum, as the threads of a block see it.
struct ConservedSum {
  const ConserveArgs& args;
  int sample;
  const SumTerm *first, *end;

  ATCA_DEVICE ConservedSum(const ConserveArgs& args, int index)
      : args(args),
        sample(blockIdx.x / args.slices),
        first(args.terms + args.starts[index]),
        end(args.terms + args.starts[index + 1]) {}

  ATCA_DEVICE float& value(const View& view, int cell, int channel) const {
    return static_cast<float*>(view.data)[offset_of(view, {sample, cell}, channel)];
  }

  // A value that is not finite stays, so that the engine still reports it.
  ATCA_DEVICE float bounded(const SumTerm& term, int cell) const {
    const float own = value(args.field, cell, term.channel);
    return fabsf(own) < INFINITY ? fminf(fmaxf(own, term.least), term.most) : own;
  }

  ATCA_DEVICE static float bound(const SumTerm& term, bool rises) {
    return rises == (term.weight > 0) ? term.most : term.least;
  }

  ATCA_DEVICE bool is_limited(bool rises) const {
    bool found = false;
    for (const SumTerm* term = first; term < end; ++term) found |= fabsf(bound(*term, rises)) < INFINITY;
    return found;
  }

  // How far a cell can move the sum.
  ATCA_DEVICE float room(int cell, bool rises, bool is_limited) const {
    if (!is_limited) return 1;
    float least = INFINITY;
#pragma unroll 1
    for (const SumTerm* term = first; term < end; ++term) {
      least = fminf(least, fabsf(__fdividef(bound(*term, rises) - bounded(*term, cell), term->weight)));
    }
    return least;
  }

  // Calls `visit` with each of the block's cells that counts, and whether it is refined.
  template <class Visit>
  ATCA_DEVICE void for_each_cell(Visit visit) const {
    const int cells = cells_in(args.grid.extent);
#pragma unroll 1
    for (int cell = blockIdx.x % args.slices * kBlockThreads + threadIdx.x; cell < cells;
         cell += args.slices * kBlockThreads) {
      if (args.mask.data && value(args.mask, cell, 0) == 0) continue;
      Cell place = cell_at(args.grid.extent, cell);
      place.sample = sample;
      visit(cell, args.depths && args.depths[patch_of(args.grid, place)] > 0);
    }
  }
};

ATCA_KERNEL(total_sums, ConserveArgs, kBlockThreads) {
#pragma unroll 1
  for (int index = 0; index < args.sums; ++index) {
    const ConservedSum sum(args, index);
    const bool is_limited[2] = {sum.is_limited(false), sum.is_limited(true)};
    // The defect, the room to fall and to rise in all cells, and that in the refined ones.
    double totals[kSumTotals] = {};
    sum.for_each_cell([&](int cell, bool is_refined) {
#pragma unroll 1
      for (const SumTerm* term = sum.first; term < sum.end; ++term) {
        totals[0] += term->weight * (sum.value(args.before, cell, term->channel) - sum.bounded(*term, cell));
      }
#pragma unroll
      for (int rises = 0; rises < 2; ++rises) {
        const float room = sum.room(cell, rises, is_limited[rises]);
        totals[1 + rises] += room;
        totals[3 + rises] += is_refined ? room : 0;
      }
    });
#pragma unroll
    for (int i = 0; i < kSumTotals; ++i) {
      const double total = block_sum(totals[i]);
      if (threadIdx.x == 0) args.totals[(index * kSumTotals + i) * gridDim.x + blockIdx.x] = total;
    }
  }
}

ATCA_KERNEL(spread_sums, ConserveArgs, kBlockThreads) {
#pragma unroll 1
  for (int index = 0; index < args.sums; ++index) {
    const ConservedSum sum(args, index);
    const auto total = [&](int i) {
      const double* slices = args.totals + (index * kSumTotals + i) * gridDim.x + sum.sample * args.slices;
      return float(block_sum(int(threadIdx.x) < args.slices ? slices[threadIdx.x] : 0));
    };
    const float defect = total(0);
    const bool rises = defect > 0;
    const bool is_limited = sum.is_limited(rises);
    const float least_room = is_limited ? fabsf(defect) : 0;
    const float all = total(1 + rises), refined = total(3 + rises);
    const bool only_refined = refined > least_room;
    const float rate = __fdividef(defect, fmaxf(only_refined ? refined : all, least_room));
    if (!(fabsf(rate) < INFINITY)) continue;
    sum.for_each_cell([&](int cell, bool is_refined) {
      if (only_refined && !is_refined) return;
      const float change = rate * sum.room(cell, rises, is_limited);
#pragma unroll 1
      for (const SumTerm* term = sum.first; term < sum.end; ++term) {
        sum.value(args.field, cell, term->channel) = sum.bounded(*term, cell) + change * term->weight;
      }
    });
  }
}

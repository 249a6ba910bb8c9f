// Restores conserved sums. src/compile/program/conserve.rs defines the result.
//
// A block takes one slice of a sample's cells. `total_sums` writes its totals of one sum. In `spread_sums`, every block
// adds up those of its sample in a fixed order, and moves its own cells. Both are bound by memory, so a thread has the
// loads of several cells in flight. Shared memory: `kSumTotals` doubles for each warp.

#include "sums.cuh"
#include "values.cuh"

namespace conserve {

constexpr int kAtOnce = 8;
using Values = float[kAtOnce];

ATCA_DEVICE double* shared_totals() { return reinterpret_cast<double*>(shared_memory()); }

// Some cells of a thread, a block's width apart.
struct Cells {
  Site first;
  bool counts[kAtOnce];
  bool is_refined[kAtOnce];

  ATCA_DEVICE Cells(const ConserveArgs& args, Site first) : first(first) {
    const int cells = cells_in(args.grid.extent);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int cell = first.cell + i * kBlockThreads;
      Cell place = cell_at(args.grid.extent, min(cell, cells - 1));
      place.sample = first.sample;
      counts[i] = cell < cells;
      is_refined[i] = args.depths && args.depths[patch_of(args.grid, place)] > 0;
    }
    if (!args.mask.data) return;
    Values mask;
    load(args.mask, 0, mask);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) counts[i] &= mask[i] != 0;
  }

  ATCA_DEVICE float* in(const View& view, int channel) const {
    return static_cast<float*>(view.data) + offset_of(view, first, channel);
  }

  // A cell that does not count reads as zero.
  ATCA_DEVICE void load(const View& view, int channel, Values& values) const {
    const float* start = in(view, channel);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      float one[1] = {};
      load_if(counts[i], one, start + i * kBlockThreads);
      values[i] = one[0];
    }
  }
};

// One sum, as the threads of a block see it.
struct Sum {
  const ConserveArgs& args;
  int sample, slice;
  const SumTerm *first, *end;

  ATCA_DEVICE Sum(const ConserveArgs& args, int index, int block)
      : args(args),
        sample(block / args.slices),
        slice(block % args.slices),
        first(args.terms + args.starts[index]),
        end(args.terms + args.starts[index + 1]) {}

  // A value that is not finite stays, so that the engine still reports it.
  ATCA_DEVICE void load_bounded(const Cells& cells, const SumTerm& term, Values& values) const {
    cells.load(args.field, term.channel, values);
#pragma unroll
    for (float& value : values) value = fabsf(value) < INFINITY ? fminf(fmaxf(value, term.least), term.most) : value;
  }

  ATCA_DEVICE static float bound(const SumTerm& term, bool rises) {
    return rises == (term.weight > 0) ? term.most : term.least;
  }

  ATCA_DEVICE bool is_limited(bool rises) const {
    bool found = false;
#pragma unroll 1
    for (const SumTerm* term = first; term < end; ++term) found |= fabsf(bound(*term, rises)) < INFINITY;
    return found;
  }

  // How far each cell can move the sum.
  ATCA_DEVICE void find_rooms(const Cells& cells, bool rises, bool is_limited, Values& rooms) const {
#pragma unroll
    for (float& room : rooms) room = is_limited ? INFINITY : 1;
#pragma unroll 1
    for (const SumTerm* term = first; is_limited && term < end; ++term) {
      Values values;
      load_bounded(cells, *term, values);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        rooms[i] = fminf(rooms[i], fabsf(__fdividef(bound(*term, rises) - values[i], term->weight)));
      }
    }
  }

  template <class Visit>
  ATCA_DEVICE void for_each_cells(Visit visit) const {
    constexpr int kBlockCells = kAtOnce * kBlockThreads;
#pragma unroll 1
    for (int cell = slice * kBlockCells + threadIdx.x; cell < cells_in(args.grid.extent);
         cell += args.slices * kBlockCells) {
      Cells cells(args, {sample, cell});
      visit(cells);
    }
  }
};

}  // namespace conserve

ATCA_KERNEL_WITH_ROOM(total_sums, ConserveArgs, kBlockThreads, 4) {
  using namespace conserve;
  const int blocks = gridDim.x / args.sums;
  const int index = blockIdx.x / blocks;
  const Sum sum(args, index, blockIdx.x % blocks);
  const bool is_limited[2] = {sum.is_limited(false), sum.is_limited(true)};
  // The defect, the room to fall and to rise in all cells, and that in the refined ones.
  double totals[kSumTotals] = {};
  sum.for_each_cells([&](const Cells& cells) {
    float parts[kSumTotals] = {};
#pragma unroll 1
    for (const SumTerm* term = sum.first; term < sum.end; ++term) {
      Values before, after;
      cells.load(args.before, term->channel, before);
      sum.load_bounded(cells, *term, after);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) parts[0] += cells.counts[i] ? term->weight * (before[i] - after[i]) : 0;
    }
#pragma unroll
    for (int rises = 0; rises < 2; ++rises) {
      Values rooms;
      sum.find_rooms(cells, rises, is_limited[rises], rooms);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        parts[1 + rises] += cells.counts[i] ? rooms[i] : 0;
        parts[3 + rises] += cells.counts[i] && cells.is_refined[i] ? rooms[i] : 0;
      }
    }
#pragma unroll
    for (int i = 0; i < kSumTotals; ++i) totals[i] += parts[i];
  });
#pragma unroll
  for (int i = 0; i < kSumTotals; ++i) {
    const double of_warp = warp_sum(totals[i]);
    if (threadIdx.x % 32 == 0) shared_totals()[threadIdx.x / 32 * kSumTotals + i] = of_warp;
  }
  __syncthreads();
  if (threadIdx.x >= kSumTotals) return;
  double total = 0;
  for (int warp = 0; warp < kBlockThreads / 32; ++warp) total += shared_totals()[warp * kSumTotals + threadIdx.x];
  args.totals[(index * kSumTotals + threadIdx.x) * blocks + blockIdx.x % blocks] = total;
}

ATCA_KERNEL(spread_sums, ConserveArgs, kBlockThreads) {
  using namespace conserve;
  const int warp = threadIdx.x / 32;
#pragma unroll 1
  for (int index = 0; index < args.sums; ++index) {
    const Sum sum(args, index, blockIdx.x);
    const bool limits[2] = {sum.is_limited(false), sum.is_limited(true)};
    // The sums take turns with two places, so that one barrier serves each.
    double* const totals = shared_totals() + index % 2 * kSumTotals;
    if (warp < kSumTotals) {
      const double* slices = args.totals + (index * kSumTotals + warp) * gridDim.x + sum.sample * args.slices;
      double own = 0;
#pragma unroll
      for (int i = 0; i < kMaxSumSlices / 32; ++i) {
        const int slice = 32 * i + threadIdx.x % 32;
        own += slice < args.slices ? slices[slice] : 0;
      }
      own = warp_sum(own);
      if (threadIdx.x % 32 == 0) totals[warp] = own;
    }
    __syncthreads();
    const float defect = totals[0];
    const bool rises = defect > 0;
    const bool is_limited = rises ? limits[1] : limits[0];
    const float least_room = is_limited ? fabsf(defect) : 0;
    const float all = totals[1 + rises];
    const float refined = totals[3 + rises];
    const bool only_refined = refined > least_room;
    const float rate = __fdividef(defect, fmaxf(only_refined ? refined : all, least_room));
    if (!(fabsf(rate) < INFINITY)) continue;
    sum.for_each_cells([&](Cells& cells) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) cells.counts[i] &= cells.is_refined[i] || !only_refined;
      Values rooms;
      sum.find_rooms(cells, rises, is_limited, rooms);
#pragma unroll 1
      for (const SumTerm* term = sum.first; term < sum.end; ++term) {
        Values values;
        sum.load_bounded(cells, *term, values);
        float* const target = cells.in(args.field, term->channel);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          store_if(cells.counts[i], target + i * kBlockThreads, {values[i] + rate * rooms[i] * term->weight});
        }
      }
    });
  }
}

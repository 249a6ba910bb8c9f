// Restores conserved sums. src/compile/program/conserve.rs defines the result.
//
// A block takes one slice of a sample's cells. `total_sums` writes its totals of one sum. In `spread_sums`, every block
// adds up those of its sample in a fixed order, and moves its own cells. Both are bound by memory, so a thread has the
// loads of several cells in flight. Shared memory: `kSumTotals` doubles for each warp.

#include "sums.cuh"
#include "values.cuh"

namespace conserve {

constexpr int kRuns = 4;

ATCA_DEVICE double* shared_totals() { return reinterpret_cast<double*>(shared_memory()); }

// Some runs of cells of a thread, each within one patch. They lie a block's runs apart.
template <int kRun>
struct Cells {
  static constexpr int kCount = kRuns * kRun;
  static constexpr int kDistance = kBlockThreads * kRun;
  using Values = float[kRuns][kRun];

  const ConserveArgs& args;
  Site first;
  bool is_taken[kRuns];
  bool is_refined[kRuns];

  ATCA_DEVICE Cells(const ConserveArgs& args, Site first) : args(args), first(first) {
    const int cells = cells_in(args.grid.extent);
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const int cell = first.cell + i * kDistance;
      Cell place = cell_at(args.grid.extent, min(cell, cells - 1));
      place.sample = first.sample;
      is_taken[i] = cell < cells;
      is_refined[i] = args.depths && args.depths[patch_of(args.grid, place)] > 0;
    }
  }

  template <class Body>
  ATCA_DEVICE static void for_each(Body body) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) body(i / kRun, i % kRun);
  }

  ATCA_DEVICE float* in(const View& view, int channel) const {
    return static_cast<float*>(view.data) + offset_of(view, first, channel);
  }

  // A run that is not taken keeps its values.
  ATCA_DEVICE void load(const View& view, int channel, Values& values) const {
    const float* start = in(view, channel);
#pragma unroll
    for (int i = 0; i < kRuns; ++i) load_if(is_taken[i], values[i], start + i * kDistance);
  }

  // A value that is not finite stays, so that the engine still reports it.
  ATCA_DEVICE void load_bounded(const SumTerm& term, Values& values) const {
    load(args.field, term.channel, values);
    for_each([&](int i, int j) {
      const float value = values[i][j];
      values[i][j] = fabsf(value) < INFINITY ? fminf(fmaxf(value, term.least), term.most) : value;
    });
  }

  // They are 1 on the cells that count, and 0 on the others.
  ATCA_DEVICE void find_weights(Values& weights) const {
    for_each([&](int i, int j) { weights[i][j] = is_taken[i]; });
    if (args.mask.data) load(args.mask, 0, weights);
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

  ATCA_DEVICE static float bound(const SumTerm& term, bool rises) {
    return rises == (term.weight > 0) ? term.most : term.least;
  }

  ATCA_DEVICE bool is_limited(bool rises) const {
    bool found = false;
#pragma unroll 1
    for (const SumTerm* term = first; term < end; ++term) found |= fabsf(bound(*term, rises)) < INFINITY;
    return found;
  }

  // How far each cell that counts can move the sum.
  template <int kRun>
  ATCA_DEVICE void find_rooms(const Cells<kRun>& cells, bool rises, bool is_limited,
                              float (&rooms)[kRuns][kRun]) const {
    cells.find_weights(rooms);
    if (!is_limited) return;
    cells.for_each([&](int i, int j) { rooms[i][j] = rooms[i][j] == 0 ? 0 : INFINITY; });
#pragma unroll 1
    for (const SumTerm* term = first; term < end; ++term) {
      float values[kRuns][kRun] = {};
      cells.load_bounded(*term, values);
      cells.for_each([&](int i, int j) {
        rooms[i][j] = fminf(rooms[i][j], fabsf(__fdividef(bound(*term, rises) - values[i][j], term->weight)));
      });
    }
  }

  template <int kRun, class Visit>
  ATCA_DEVICE void for_each_cells(Visit visit) const {
    constexpr int kBlockCells = kRuns * kRun * kBlockThreads;
#pragma unroll 1
    for (int cell = slice * kBlockCells + threadIdx.x * kRun; cell < cells_in(args.grid.extent);
         cell += args.slices * kBlockCells) {
      Cells<kRun> cells(args, {sample, cell});
      visit(cells);
    }
  }

  // The totals are the defect, the room to fall and to rise in all cells, and that in the refined ones.
  template <int kRun>
  ATCA_DEVICE void add_to(double (&totals)[kSumTotals]) const {
    const bool limits[2] = {is_limited(false), is_limited(true)};
    for_each_cells<kRun>([&](const Cells<kRun>& cells) {
      float parts[kSumTotals] = {};
      float weights[kRuns][kRun];
#pragma unroll 1
      for (const SumTerm* term = first; term < end; ++term) {
        float before[kRuns][kRun] = {};
        float after[kRuns][kRun] = {};
        cells.load(args.before, term->channel, before);
        cells.load_bounded(*term, after);
        cells.find_weights(weights);
        cells.for_each(
            [&](int i, int j) { parts[0] += weights[i][j] == 0 ? 0 : term->weight * (before[i][j] - after[i][j]); });
      }
#pragma unroll
      for (int rises = 0; rises < 2; ++rises) {
        find_rooms(cells, rises, limits[rises], weights);
        cells.for_each([&](int i, int j) {
          parts[1 + rises] += weights[i][j];
          parts[3 + rises] += cells.is_refined[i] ? weights[i][j] : 0;
        });
      }
#pragma unroll
      for (int i = 0; i < kSumTotals; ++i) totals[i] += parts[i];
    });
  }

  template <int kRun>
  ATCA_DEVICE void spread(bool rises, bool is_limited, bool only_refined, float rate) const {
    for_each_cells<kRun>([&](Cells<kRun>& cells) {
      bool takes_any = false;
#pragma unroll
      for (int i = 0; i < kRuns; ++i) takes_any |= cells.is_taken[i] &= cells.is_refined[i] || !only_refined;
      if (!takes_any) return;
      float rooms[kRuns][kRun];
      find_rooms(cells, rises, is_limited, rooms);
#pragma unroll 1
      for (const SumTerm* term = first; term < end; ++term) {
        float values[kRuns][kRun] = {};
        cells.load_bounded(*term, values);
        cells.for_each([&](int i, int j) { values[i][j] += rate * rooms[i][j] * term->weight; });
        float* const target = cells.in(args.field, term->channel);
#pragma unroll
        for (int i = 0; i < kRuns; ++i) store_if(cells.is_taken[i], target + i * cells.kDistance, values[i]);
      }
    });
  }
};

}  // namespace conserve

ATCA_KERNEL(total_sums, ConserveArgs, kBlockThreads) {
  using namespace conserve;
  const int blocks = gridDim.x / args.sums;
  const int index = blockIdx.x / blocks;
  const Sum sum(args, index, blockIdx.x % blocks);
  double totals[kSumTotals] = {};
  args.run == 4 ? sum.add_to<4>(totals) : sum.add_to<1>(totals);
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
    args.run == 4 ? sum.spread<4>(rises, is_limited, only_refined, rate)
                  : sum.spread<1>(rises, is_limited, only_refined, rate);
  }
}

// The norms over groups of a cell's channels: LayerNorm, RMSNorm and softmax.
//
// A team of lanes takes each group, and reads it three times, the last two from L1. The kernels are bound by memory.

#include "epilogue.cuh"
#include "sums.cuh"
#include "tiles.cuh"

namespace cell_norm {

// One lane's share of a group.
struct Group {
  const CellNormArgs& args;
  Site sites[1];
  int first, end;  // its first channel, and the one past the group

  template <class Body>
  ATCA_DEVICE void for_each_vector(Body body) const {
    for (int channel = first; channel < end; channel += args.team * kVector) {
      Vector values[1];
      load_cells(args.source, sites, channel, values);
      body(channel, values);
    }
  }

  template <class Body>
  ATCA_DEVICE void for_each_value(Body body) const {
    for_each_vector([&](int channel, Vector(&values)[1]) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        if (channel + i < end) body(values[0][i]);
      }
    });
  }

  template <class Function>
  ATCA_DEVICE float sum_of(Function function) const {
    float sum = 0;
    for_each_value([&](float value) { sum += function(value); });
    return team_sum(sum, args.team);
  }

  // It passes over a NaN, which a later sum then meets.
  ATCA_DEVICE float greatest() const {
    float most = -INFINITY;
    for_each_value([&](float value) { most = fmaxf(most, value); });
    for (int distance = args.team / 2; distance > 0; distance /= 2) most = fmaxf(most, exchange(most, distance));
    return most;
  }

  template <class Function>
  ATCA_DEVICE void finish(Function function) const {
    for_each_vector([&](int channel, Vector(&values)[1]) {
      transform(values, [&](float value, int, int) { return function(value); });
      run_epilogue(args.epilogue, sites, channel, values);
    });
  }
};

template <class Body>
ATCA_DEVICE void for_each_group(const CellNormArgs& args, Body body) {
  const int groups = row_count(args.tiles) * args.groups;
  // Whole warps stay in the loop, since their lanes exchange sums.
  for_each_index(divide_up(groups * args.team, 32) * 32, [&](int index) {
    const int group = index / args.team;
    const Cell cell = group < groups ? locate(args.tiles, group / args.groups) : Cell{-1};
    const int start = group % args.groups * args.width;
    body(Group{args, {site_in(args.tiles, cell)}, start + index % args.team * kVector, start + args.width});
  });
}

}  // namespace cell_norm

ATCA_KERNEL(layer_norm, CellNormArgs, kBlockThreads) {
  cell_norm::for_each_group(args, [&](const cell_norm::Group& group) {
    const float mean = args.centred ? group.sum_of([](float value) { return value; }) / args.width : 0;
    const float squares = group.sum_of([&](float value) { return (value - mean) * (value - mean); });
    const float size = sqrtf(squares / args.width + args.epsilon);
    const float gain = 1 / (size < args.floor ? args.floor : size);
    group.finish([&](float value) { return (value - mean) * gain; });
  });
}

ATCA_KERNEL(softmax, CellNormArgs, kBlockThreads) {
  cell_norm::for_each_group(args, [&](const cell_norm::Group& group) {
    constexpr float kLog2OfE = 1.442695041f;
    const float greatest = group.greatest();
    const auto weight = [&](float value) { return quick_exp2((value - greatest) * kLog2OfE); };
    const float gain = 1 / group.sum_of(weight);
    group.finish([&](float value) { return weight(value) * gain; });
  });
}

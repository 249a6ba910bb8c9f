// The products between a field's cells and a few tokens, for each head.
//
// The weights have a channel for each head and token, and the values a vector or more for each head. A thread computes
// one vector of four tokens, or of four cells. The operands may be in f32, since weights that sum to one over a large
// field are too small for f16. So the kernels do not use the tensor cores, and FMAs and L1 bound them.

#include "epilogue.cuh"
#include "tiles.cuh"

namespace tokens {

// What one thread computes.
struct Rows {
  Site sites[kTokenRows];
  int channel;
  int first_weight;  // of the channel's head
};

// Calls `body` with each run of rows and each vector of channels.
template <class Body>
ATCA_DEVICE void for_each_run(const TokenArgs& args, Body body) {
  const int area = tile_area(args.tiles);
  const int runs = divide_up(area, kTokenRows);
  const int vectors = vectors_in(args.epilogue.channels);
  for_each_index(tile_count(args.tiles) * runs * vectors, [&](int index) {
    const int sample = sample_of(args.tiles, index / vectors / runs);
    const int first = index / vectors % runs * kTokenRows;
    Rows rows;
#pragma unroll
    for (int row = 0; row < kTokenRows; ++row) rows.sites[row] = {first + row < area ? sample : -1, first + row};
    rows.channel = index % vectors * kVector;
    rows.first_weight = rows.channel / args.width * args.tokens;
    Vector sums[kTokenRows] = {};
    body(rows, sums);
    run_epilogue(args.epilogue, rows.sites, rows.channel, sums);
  });
}

}  // namespace tokens

// The result's cells are [chunk, token], and a run's tokens lie in one vector of the weights.
ATCA_KERNEL(to_tokens, TokenArgs, kBlockThreads) {
  tokens::for_each_run(args, [&](const tokens::Rows& rows, Vector(&sums)[kTokenRows]) {
    const int sample = rows.sites[0].sample;
    const int token = rows.sites[0].cell % args.tokens;
    const int first = rows.sites[0].cell / args.tokens * kTokenChunkCells;
    const bool is_upper = token % kVector != 0;
#pragma unroll 2
    for (int cell = first; cell < min(first + kTokenChunkCells, args.cells); ++cell) {
      Vector weights, values;
      load(args.weights, {sample, cell}, rows.first_weight + token / kVector * kVector, weights);
      load(args.values, {sample, cell}, rows.channel, values);
      transform(sums, [&](float sum, int row, int i) {
        return fmaf(is_upper ? weights[kTokenRows + row] : weights[row], values[i], sum);
      });
    }
  });
}

ATCA_KERNEL(from_tokens, TokenArgs, kBlockThreads) {
  tokens::for_each_run(args, [&](const tokens::Rows& rows, Vector(&sums)[kTokenRows]) {
    for (int first = 0; first < args.tokens; first += kVector) {
      Vector weights[kTokenRows];
      load_cells(args.weights, rows.sites, rows.first_weight + first, weights);
#pragma unroll
      for (int token = 0; token < kVector; ++token) {
        Vector values;
        load(args.values, {rows.sites[0].sample, first + token}, rows.channel, values);
        transform(sums, [&](float sum, int row, int i) { return fmaf(weights[row][token], values[i], sum); });
      }
    }
  });
}

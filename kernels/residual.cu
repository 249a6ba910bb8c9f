// Residuals of the equations, on [sample][cell] fields in f32. A thread takes one cell; they are bound by memory.

#include "tiles.cuh"

// The stencil of src/pde/burgers.rs.
ATCA_KERNEL(burgers_residual, ResidualArgs, kBlockThreads) {
  for_each_index(args.samples * args.cells, [&](int index) {
    const int sample = index / args.cells;
    const auto middle = [&](int shift) {
      const int at = sample * args.cells + wrapped(index % args.cells + shift, args.cells, true);
      return 0.5f * (args.before[at] + args.after[at]);
    };
    const float left = middle(-1), centre = middle(0), right = middle(1);
    args.target[index] = args.after[index] - args.before[index] + args.advection * (right - left) * (right + left) -
                         args.nu[sample] * args.diffusion * ((right - centre) - (centre - left));
  });
}

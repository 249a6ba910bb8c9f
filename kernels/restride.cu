// Copies between a row-major field and a caller's array in another order, such as Fortran's.
//
// A thread takes one value. Only the row-major side is read or written in whole lines, so the L2 cache bounds it.

#include "tiles.cuh"

ATCA_KERNEL(restride, RestrideArgs, kBlockThreads) {
  for_each_index(args.count, [&](int index) {
    uint64_t offset = 0;
    int rest = index;
#pragma unroll
    for (int axis = kMaxRank - 1; axis >= 0; --axis) {
      offset += rest % args.sides[axis] * args.strides[axis];
      rest /= args.sides[axis];
    }
    if (args.packs) {
      args.packed[index] = args.strided[offset];
    } else {
      args.strided[offset] = args.packed[index];
    }
  });
}

// Runs the instructions that end a prediction, such as a gas's floors. src/compile/program/bound.rs defines them.
//
// The field is planar f32, and changes in place. A thread takes eight cells, a block's width apart, and keeps their
// registers in shared memory, where an instruction can index them. It writes only a value that changes, so the kernel
// is bound by reading the field.
// Shared memory: 32 bytes for each thread and register.

#include "epilogue.cuh"

namespace bounds {

constexpr int kPieceCells = kBoundCells * kBlockThreads;

ATCA_DEVICE float4* register_at(int number) {
  return reinterpret_cast<float4*>(shared_memory()) + 2 * number * kBlockThreads + threadIdx.x;
}

ATCA_DEVICE void read(int number, Vector& values) {
  load_four(&register_at(number)->x, values);
  load_four(&register_at(number)[kBlockThreads].x, values + 4);
}

ATCA_DEVICE void write(int number, const Vector& values) {
  *register_at(number) = make_float4(values[0], values[1], values[2], values[3]);
  register_at(number)[kBlockThreads] = make_float4(values[4], values[5], values[6], values[7]);
}

// A thread's cells of one sample. Only the `remaining` cells from its first exist.
struct Cells {
  Site first;
  int remaining;

  ATCA_DEVICE float* in(const View& view) const { return static_cast<float*>(view.data) + offset_of(view, first, 0); }

  ATCA_DEVICE void load(const View& view, Vector& values) const {
    const float* start = in(view);
    const bool is_one_value = view.cell_stride == 0;
    float one[1] = {};
    load_if(is_one_value, one, start);
    if (is_one_value) {
#pragma unroll
      for (int i = 0; i < kBoundCells; ++i) values[i] = one[0];
      return;
    }
#pragma unroll
    for (int i = 0; i < kBoundCells; ++i) {
      one[0] = 0;
      load_if(i * kBlockThreads < remaining, one, start + i * kBlockThreads);
      values[i] = one[0];
    }
  }

  // A value that is not finite stays, so that the engine still reports it.
  ATCA_DEVICE void store(const View& view, const Vector& values) const {
    Vector old;
    load(view, old);
#pragma unroll
    for (int i = 0; i < kBoundCells; ++i) {
      const bool changes = i * kBlockThreads < remaining && old[i] != values[i] && fabsf(old[i]) < INFINITY;
      store_if(changes, in(view) + i * kBlockThreads, {values[i]});
    }
  }
};

ATCA_DEVICE void execute(const Instruction& instruction, const Cells& cells) {
  const int to = instruction.to;
  const int left = instruction.left;
  const int right = instruction.right;
  const uint32_t operation = instruction.op.operation;
  Vector values[1];
  if (left < 0) {
    cells.load(instruction.op.view, values[0]);
    return write(to, values[0]);
  }
  read(left, values[0]);
  if (right >= 0) {
    Vector operand[1];
    read(right, operand[0]);
    combine_values(operation, values, operand);
    return write(to, values[0]);
  }
  if (operation == kStore) return cells.store(instruction.op.view, values[0]);
  activate(instruction.op, values);
  write(to, values[0]);
}

}  // namespace bounds

ATCA_KERNEL(bound, BoundArgs, kBlockThreads) {
  using namespace bounds;
  // Each instruction would otherwise wait for the L2 cache in its turn.
  for (int at = threadIdx.x * kSectorBytes; at < args.length * int(sizeof(Instruction));
       at += kBlockThreads * kSectorBytes) {
    bring_into_cache(reinterpret_cast<const char*>(args.instructions) + at, register_at(0));
  }
  commit_copies();
  wait_for_copies<0>();
  const int pieces = divide_up(args.cells, kPieceCells);
#pragma unroll 1
  for (int item = blockIdx.x; item < args.samples * pieces; item += gridDim.x) {
    const int first = item % pieces * kPieceCells + threadIdx.x;
    const Cells cells = {{item / pieces, first}, args.cells - first};
#pragma unroll 1
    for (int index = 0; index < args.length; ++index) execute(args.instructions[index], cells);
  }
}

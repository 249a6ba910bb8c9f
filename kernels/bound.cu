// Runs the instructions that end a prediction, such as a gas's floors. src/compile/program/bound.rs defines them.
//
// The field is planar f32, and changes in place. A thread takes eight cells, a block's width apart. Their running
// values are in its registers, and the few that an instruction keeps are in shared memory. A block first asks for all
// its channels, so that no instruction waits for memory in its turn, and it writes only a value that changes. Shared
// memory: 32 bytes for each thread and register.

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
#pragma unroll
    for (int i = 0; i < kBoundCells; ++i) {
      float one[1] = {};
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

ATCA_DEVICE void execute(const Instruction& instruction, const Cells& cells, Vector (&running)[1]) {
  const EpilogueOp& op = instruction.op;
  if (instruction.kind == kNoOperand) return activate(op, running);
  if (op.operation == kStore) {
    return instruction.kind == kRegister ? write(op.operand, running[0]) : cells.store(op.view, running[0]);
  }
  Vector operand[1];
  if (instruction.kind == kChannel) {
    cells.load(op.view, operand[0]);
  } else if (instruction.kind == kRegister) {
    read(op.operand, operand[0]);
  } else {
    float one[1] = {__uint_as_float(op.operand)};
    load_if(instruction.kind == kOneValue, one, cells.in(op.view));
    transform(operand, [&](float, int, int) { return one[0]; });
  }
  if (instruction.replaces) return transform(running, [&](float, int, int i) { return operand[0][i]; });
  combine_values(op.operation, running, operand);
}

}  // namespace bounds

ATCA_KERNEL_WITH_ROOM(bound, BoundArgs, kBlockThreads, 4) {
  using namespace bounds;
  const int pieces = divide_up(args.cells, kPieceCells);
  const int sample = blockIdx.x / pieces;
  const int corner = blockIdx.x % pieces * kPieceCells;
  const Cells sector = {{sample, min(corner + int(threadIdx.x) * kBoundCells, args.cells - 1)}};
#pragma unroll 1
  for (int index = 0; index < args.warmed_count; ++index) bring_into_cache(sector.in(args.warmed[index]));
#pragma unroll 1
  for (int at = threadIdx.x * kSectorBytes; at < args.length * int(sizeof(Instruction));
       at += kBlockThreads * kSectorBytes) {
    bring_into_cache(reinterpret_cast<const char*>(args.instructions) + at);
  }
  const int first = corner + threadIdx.x;
  const Cells cells = {{sample, first}, args.cells - first};
  Vector running[1] = {};
#pragma unroll 1
  for (int index = 0; index < args.length; ++index) {
    const Instruction instruction = args.instructions[index];
    execute(instruction, cells, running);
  }
}

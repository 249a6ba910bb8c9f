// Runs the instructions that end a prediction, such as a gas's floors. src/compile/program/bound.rs defines them.
//
// The field is planar f32, and changes in place. A thread takes four cells, a block's width apart, and keeps their
// registers in shared memory, where an instruction can index them. It writes only a value that changes, so the kernel
// is bound by reading the field.
// Shared memory: 16 bytes for each thread and register.

#include "epilogue.cuh"

ATCA_KERNEL(bound, BoundArgs, kBlockThreads) {
  float4* const registers = reinterpret_cast<float4*>(shared_memory()) + threadIdx.x;
  const auto read = [&](int number, Vector& values) {
    const float4 four = registers[number * kBlockThreads];
    values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
  };
  const int pieces = divide_up(args.cells, kBoundCells * kBlockThreads);
#pragma unroll 1
  for (int item = blockIdx.x; item < args.samples * pieces; item += gridDim.x) {
    const int sample = item / pieces;
    const int first = item % pieces * kBoundCells * kBlockThreads + threadIdx.x;
    const auto for_each_cell = [&](const View& view, auto access) {
#pragma unroll
      for (int i = 0; i < kBoundCells; ++i) {
        const int cell = first + i * kBlockThreads;
        if (cell < args.cells) access(i, static_cast<float*>(view.data) + offset_of(view, {sample, cell}, 0));
      }
    };
#pragma unroll 1
    for (int index = 0; index < args.length; ++index) {
      const Instruction instruction = args.instructions[index];
      const EpilogueOp& op = instruction.op;
      Vector values[1] = {}, operand[1] = {};
      if (instruction.left >= 0) {
        read(instruction.left, values[0]);
      } else {
        for_each_cell(op.view, [&](int i, const float* address) { values[0][i] = *address; });
      }
      if (op.operation == kStore) {
        // A value that is not finite stays, so that the engine still reports it.
        for_each_cell(op.view, [&](int i, float* address) {
          const float old = *address;
          if (old != values[0][i] && fabsf(old) < INFINITY) *address = values[0][i];
        });
        continue;
      }
      if (instruction.right >= 0) {
        read(instruction.right, operand[0]);
        combine_values(op.operation, values, operand);
      } else if (instruction.left >= 0) {
        activate(op, values);
      }
      registers[instruction.to * kBlockThreads] = make_float4(values[0][0], values[0][1], values[0][2], values[0][3]);
    }
  }
}

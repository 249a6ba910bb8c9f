// The stand-in's simulated GPU, as kernels and the driver see it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

namespace standin {

constexpr int kWarpSize = 32;
constexpr int kMaxThreads = 1024;
constexpr int kDefaultSharedBytes = 48 * 1024;
// The driver keeps this much for itself in each block.
constexpr int kReservedSharedBytes = 1024;

// The limits of an A100, or of an H100 from the capability 90.
struct Chip {
  int capability;
  int multiprocessors;
  int shared_bytes;  // of a multiprocessor

  int block_shared_bytes() const { return shared_bytes - kReservedSharedBytes; }
};
extern const Chip chip;

namespace sass {
struct Kernel;
}

// A kernel has either a body that g++ compiled from its source, or nvcc's machine code.
struct Kernel {
  const char* name;
  void (*body)(const void* args);
  size_t args_bytes;
  unsigned most_threads;
  int registers;
  sass::Kernel* machine_code;
};
using Kernels = std::map<std::string, Kernel>;

struct LaunchShape {
  unsigned blocks, threads, shared_bytes;
};

// Where the running thread is. Kernels use one axis only.
struct Position {
  struct {
    unsigned x;
  } thread, block, grid;
};
extern Position position;

// Stands in for time. It counts work, so the same run always takes as long.
extern uint64_t ticks;

// devices.cpp and launches.cpp
long long setting(const char* name, long long otherwise);
void log(const std::string& line);
bool register_kernel(Kernel kernel);

// sass/: the executor of machine code. `load` and `run` return what went wrong, or nothing.
namespace sass {
std::string load(const void* fatbin, Kernels& kernels);
std::string run(Kernel& kernel, LaunchShape shape, int device, const void* args);
// The counts since the last call, as `name=value` words.
std::string take_counts(const Kernel& kernel);
}  // namespace sass

// block.cpp: threads, and how they wait for each other.

// Runs a launch. Returns what went wrong, or nothing.
std::string run(const Kernel& kernel, LaunchShape shape, int device, const void* args);
// Abandons the launch.
[[noreturn]] void fault(const std::string& what);
// Waits for the block, and returns whether any thread voted yes.
bool barrier(bool vote);
// Waits for the warp, which then runs `collective` once on the operands of all its lanes.
using Collective = void (*)(void* const* operands);
void meet(Collective collective, void* operand);
bool is_on_a_stack(const void* address);

// warp.cpp: the instructions that a warp runs together.
void load_matrices(uint32_t* fragment, const void* row);
void load_transposed(uint32_t* fragment, const void* row);
void multiply_accumulate(bool bf16, float* sum, const uint32_t* a, uint32_t b0, uint32_t b1);
uint32_t ballot(bool vote);
uint32_t shuffle(uint32_t value, int lane);

// memory.cpp: allocations, and the check of each access.

// Returns null if there is no room.
void* allocate(size_t bytes, int device, bool poisoned);
bool release(void* address);
bool is_allocated(const void* address, size_t bytes);
size_t allocated_bytes();

struct Span {
  char* start;
  size_t bytes;
  int device;
};
// The span is empty if no allocation holds the address.
Span allocation_at(const void* address);

void begin_launch(int device, const void* args, size_t args_bytes, size_t shared_bytes);
void begin_block();
void pass_barrier();
void end_thread();
// Overwrites the first word of global memory that the last launch wrote.
void spoil_first_store();

char* shared_memory();
void read_matrix_row(const void* address, const void* instruction);
bool arrive_last(uint32_t* counter);
void increment_shared(uint32_t* counter);
void copy_async(void* target, const void* source, bool real);
void commit_copies();
void wait_for_copies(size_t pending);

// traffic.cpp: what a GPU's memory system would make of the accesses.

struct Access {
  const void *instruction, *address;
  size_t bytes;
  bool shared, writes;
  bool pipelined;  // between a thread's first asynchronous copy and its last wait
  bool matrix;     // a row of an ldmatrix
};

extern const bool counts_traffic;
void note(Access access);
// Every lane of the warp has run up to the same point.
void settle_warp();
// The counts since the last call, as `name=value` words.
std::string take_traffic();

}  // namespace standin

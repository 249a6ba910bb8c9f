// Modules, occupancy, launches and graphs.

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <map>
#include <sstream>

#include "driver.h"

namespace standin {

// A kernel as one context has loaded it.
struct Function {
  const Kernel* kernel;
  Context* context;
  int shared_limit = kDefaultSharedBytes;
};

// CUDA_KERNEL_NODE_PARAMS, as far as it is read.
struct KernelNode {
  Function* function;
  unsigned grid[3], block[3], shared_bytes;
  char** args;
};

namespace {

// What one multiprocessor of an A100 has.
constexpr int kResidentThreads = 2048;
constexpr int kResidentBlocks = 32;
constexpr int kSchedulers = 4;
constexpr int kSchedulerRegisters = 16384;
constexpr int kResidentSharedBytes = 164 * 1024;
// The driver keeps this much for itself in each block.
constexpr int kReservedSharedBytes = 1024;

long long kernels_run;

std::map<std::string, Kernel>& kernels() {
  static std::map<std::string, Kernel> all;
  return all;
}

int round_up(int value, int multiple) { return (value + multiple - 1) / multiple * multiple; }

int registers_of(const Kernel& kernel) {
  static const std::string usage = [] {
    std::stringstream text;
    if (const char* path = getenv("ATCA_STANDIN_REGISTERS")) text << std::ifstream(path).rdbuf();
    return text.str();
  }();
  const size_t heading = usage.find("Function " + std::string(kernel.name) + ":");
  return heading == usage.npos ? 1 : atoi(&usage[usage.find("REG:", heading) + strlen("REG:")]);
}

int resident_blocks(const Kernel& kernel, int threads, int shared_bytes) {
  const int warps_by_registers = kSchedulers * (kSchedulerRegisters / (round_up(registers_of(kernel), 8) * kWarpSize));
  return std::min({kResidentBlocks, kResidentThreads / threads, warps_by_registers * kWarpSize / threads,
                   kResidentSharedBytes / (round_up(shared_bytes, 128) + kReservedSharedBytes)});
}

void execute(const Kernel& kernel, LaunchShape shape, int device, const void* args) {
  static const std::string wrong = getenv("ATCA_STANDIN_WRONG") ? getenv("ATCA_STANDIN_WRONG") : "";
  ticks += shape.blocks;
  const std::string failure = dry ? "" : run(kernel, shape, device, args);
  if (!dry && wrong == kernel.name) spoil_first_store();
  const int slots = kMultiprocessors * resident_blocks(kernel, shape.threads, shape.shared_bytes);
  log("kernel " + std::string(kernel.name) + " blocks=" + std::to_string(shape.blocks) +
      " slots=" + std::to_string(slots) + " shared=" + std::to_string(shape.shared_bytes) + take_traffic());
  faulted = !failure.empty() || ++kernels_run == setting("ATCA_STANDIN_FAILED_LAUNCH", 0);
  if (!failure.empty()) fprintf(stderr, "stand-in: %s\n", failure.c_str());
}

// Checks a launch, and copies its arguments.
Result prepare(const KernelNode& node, Task* task) {
  const Kernel* kernel = node.function->kernel;
  const LaunchShape shape = {node.grid[0], node.block[0], node.shared_bytes};
  if (node.function->context != current_context()) return kInvalidHandle;
  const bool one_axis = node.grid[1] == 1 && node.grid[2] == 1 && node.block[1] == 1 && node.block[2] == 1;
  const bool threads_fit = shape.threads > 0 && shape.threads % kWarpSize == 0 && shape.threads <= kernel->most_threads;
  const bool shared_fits = shape.shared_bytes <= unsigned(node.function->shared_limit);
  if (!one_axis || !threads_fit || int(shape.blocks) <= 0 || !shared_fits) return kInvalidValue;
  const std::vector<char> args(node.args[0], node.args[0] + kernel->args_bytes);
  return give(task, [=, device = current_context()->device] { execute(*kernel, shape, device, args.data()); });
}

}  // namespace

bool register_kernel(Kernel kernel) { return kernels().emplace(kernel.name, kernel).second; }

// The image is only checked to be a fatbin, since the kernels are already in this library. A module is its context.
API cuModuleLoadData(Context** module, const void* image) {
  ENTER(kNoCapture);
  return memcmp(image, "\x50\xed\x55\xba", 4) == 0 ? give(module, current_context()) : kInvalidImage;
}

API cuModuleUnload(Context* module) {
  ENTER(kNoCapture);
  return drain(module);
}

API cuModuleGetFunction(Function** function, Context* module, const char* name) {
  ENTER(kContext);
  static std::map<std::pair<Context*, std::string>, Function> loaded;
  if (module != current_context()) return kInvalidHandle;
  if (!kernels().count(name)) return kNotFound;
  return give(function, &loaded.try_emplace({module, name}, Function{&kernels().at(name), module}).first->second);
}

API cuFuncGetAttribute(int* value, int attribute, Function*) {
  ENTER(kContext);
  constexpr int kStaticSharedBytes = 1;
  return attribute == kStaticSharedBytes ? give(value, 0) : kInvalidValue;
}

API cuFuncSetAttribute(Function* function, int attribute, int value) {
  ENTER(kContext);
  constexpr int kSharedLimit = 8;
  return attribute == kSharedLimit && value <= kMaxSharedBytes ? give(&function->shared_limit, value) : kInvalidValue;
}

API cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, Function* function, int threads,
                                                         size_t shared_bytes, unsigned) {
  ENTER(kContext);
  if (function->context != current_context()) return kInvalidHandle;
  const bool can_launch = shared_bytes <= size_t(function->shared_limit);
  return give(blocks, can_launch ? resident_blocks(*function->kernel, threads, shared_bytes) : 0);
}

API cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream* stream, char** args, void**) {
  ENTER(kContext);
  if (!named(stream) || named(stream)->context != current_context()) return kInvalidHandle;
  Task task;
  const KernelNode node = {function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, args};
  const Result result = prepare(node, &task);
  return result ? result : submit(stream, task);
}

API cuGraphCreate(Graph** graph, unsigned) {
  ENTER(kContext);
  return give(graph, new Graph{current_context()});
}

// A node's handle is its number, from 1. A GPU may run nodes in any order that their edges allow, so only a chain is
// accepted.
API cuGraphAddKernelNode_v2(size_t* handle, Graph* graph, const size_t* after, size_t edges, const KernelNode* node) {
  ENTER(kContext);
  const bool extends_chain = graph->nodes.empty() ? edges == 0 : edges == 1 && after[0] == graph->nodes.size();
  if (!extends_chain) return kInvalidValue;
  Task task;
  if (const Result refusal = prepare(*node, &task)) return refusal;
  graph->nodes.push_back(task);
  return give(handle, graph->nodes.size());
}

API cuGraphInstantiateWithFlags(Graph** instance, Graph* graph, unsigned long long) {
  ENTER(kContext);
  return give(instance, new Graph(*graph));
}

API cuGraphLaunch(Graph* instance, Stream* stream) {
  ENTER(kNoCapture);
  if (!named(stream) || named(stream)->context != instance->context) return kInvalidHandle;
  for (const Task& task : instance->nodes) submit(stream, task);
  return kSuccess;
}

API cuGraphDestroy(Graph* graph) {
  ENTER(kContext);
  delete graph;
  return kSuccess;
}

// Launches that are queued still run.
API cuGraphExecDestroy(Graph* instance) {
  ENTER(kContext);
  delete instance;
  return kSuccess;
}

}  // namespace standin

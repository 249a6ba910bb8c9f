// Modules, occupancy, launches and graphs.

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <map>
#include <sstream>

#include "driver.h"

namespace standin {

// A kernel as one module has loaded it.
struct Function {
  Kernel kernel;
  Context* context;
  int shared_limit = kDefaultSharedBytes;
};

struct Module {
  Context* context;
  std::map<std::string, Function> functions;
};

// CUDA_KERNEL_NODE_PARAMS, as far as it is read.
struct KernelNode {
  Function* function;
  unsigned grid[3], block[3], shared_bytes;
  char** args;
};

namespace {

// What one multiprocessor has.
constexpr int kResidentThreads = 2048;
constexpr int kResidentBlocks = 32;
constexpr int kSchedulers = 4;
constexpr int kSchedulerRegisters = 16384;

const bool runs_machine_code = setting("ATCA_STANDIN_SASS", 0);
long long kernels_run;

Kernels& source_kernels() {
  static Kernels all;
  return all;
}

int round_up(int value, int multiple) { return (value + multiple - 1) / multiple * multiple; }

int registers_of(const Kernel& kernel) {
  if (kernel.machine_code) return kernel.registers;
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
                   chip.shared_bytes / (round_up(shared_bytes, 128) + kReservedSharedBytes)});
}

void execute(const Kernel& kernel, LaunchShape shape, int device, const void* args) {
  static const std::string wrong = getenv("ATCA_STANDIN_WRONG") ? getenv("ATCA_STANDIN_WRONG") : "";
  ticks += shape.blocks;
  std::string failure;
  if (!dry && kernel.machine_code) {
    failure = sass::run(*kernel.machine_code, shape, device, args);
  } else if (!dry) {
    failure = run(kernel, shape, device, args);
    if (wrong == kernel.name) spoil_first_store();
  }
  const std::string counts = kernel.machine_code ? sass::take_counts(*kernel.machine_code) : take_traffic();
  const int slots = chip.multiprocessors * resident_blocks(kernel, shape.threads, shape.shared_bytes);
  log("kernel " + std::string(kernel.name) + " blocks=" + std::to_string(shape.blocks) +
      " slots=" + std::to_string(slots) + " shared=" + std::to_string(shape.shared_bytes) + counts);
  faulted = !failure.empty() || ++kernels_run == setting("ATCA_STANDIN_FAILED_LAUNCH", 0);
  if (!failure.empty()) fprintf(stderr, "stand-in: %s\n", failure.c_str());
}

// Checks a launch, and copies its arguments.
Result prepare(const KernelNode& node, Task* task) {
  const Kernel* kernel = &node.function->kernel;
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

bool register_kernel(Kernel kernel) { return source_kernels().emplace(kernel.name, kernel).second; }

// The sources are already in this library, so for them the image is only checked to be a fatbin.
API cuModuleLoadData(Module** module, const void* image) {
  ENTER(kNoCapture);
  if (memcmp(image, "\x50\xed\x55\xba", 4) != 0) return kInvalidImage;
  Kernels kernels;
  if (!runs_machine_code) {
    kernels = source_kernels();
  } else if (const std::string failure = sass::load(image, kernels); !failure.empty()) {
    fprintf(stderr, "stand-in: %s\n", failure.c_str());
    return kInvalidImage;
  }
  *module = new Module{current_context()};
  for (const auto& [name, kernel] : kernels) (*module)->functions[name] = {kernel, current_context()};
  return kSuccess;
}

API cuModuleUnload(Module* module) {
  ENTER(kNoCapture, module);
  for (const auto& [name, function] : module->functions) destroy(&function);
  destroy(module);
  return drain(module->context);
}

API cuModuleGetFunction(Function** function, Module* module, const char* name) {
  ENTER(kContext, module);
  if (module->context != current_context()) return kInvalidHandle;
  return module->functions.count(name) ? give(function, &module->functions.at(name)) : kNotFound;
}

API cuFuncGetAttribute(int* value, int attribute, Function* function) {
  ENTER(kContext, function);
  constexpr int kStaticSharedBytes = 1;
  return attribute == kStaticSharedBytes ? give(value, 0) : kInvalidValue;
}

API cuFuncSetAttribute(Function* function, int attribute, int value) {
  ENTER(kContext, function);
  constexpr int kSharedLimit = 8;
  return attribute == kSharedLimit && value <= chip.block_shared_bytes() ? give(&function->shared_limit, value)
                                                                         : kInvalidValue;
}

API cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, Function* function, int threads,
                                                         size_t shared_bytes, unsigned) {
  ENTER(kContext, function);
  if (function->context != current_context()) return kInvalidHandle;
  const bool can_launch = shared_bytes <= size_t(function->shared_limit);
  return give(blocks, can_launch ? resident_blocks(function->kernel, threads, shared_bytes) : 0);
}

API cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream* stream, char** args, void**) {
  ENTER(kContext, function, stream);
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
  ENTER(kContext, graph, node->function);
  const bool extends_chain = graph->nodes.empty() ? edges == 0 : edges == 1 && after[0] == graph->nodes.size();
  if (!extends_chain) return kInvalidValue;
  Task task;
  if (const Result refusal = prepare(*node, &task)) return refusal;
  graph->nodes.push_back(task);
  return give(handle, graph->nodes.size());
}

API cuGraphInstantiateWithFlags(Graph** instance, Graph* graph, unsigned long long) {
  ENTER(kContext, graph);
  return give(instance, new Graph(*graph));
}

API cuGraphLaunch(Graph* instance, Stream* stream) {
  ENTER(kNoCapture, instance, stream);
  if (!named(stream) || named(stream)->context != instance->context) return kInvalidHandle;
  for (const Task& task : instance->nodes) submit(stream, task);
  return kSuccess;
}

API cuGraphDestroy(Graph* graph) {
  ENTER(kContext, graph);
  graph->nodes.clear();
  return destroy(graph);
}

// Launches that are queued still run.
API cuGraphExecDestroy(Graph* instance) {
  ENTER(kContext, instance);
  instance->nodes.clear();
  return destroy(instance);
}

}  // namespace standin

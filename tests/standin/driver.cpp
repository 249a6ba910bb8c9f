// The part of the CUDA driver API that the engine calls, with the real driver's rules.
//
// Work waits in its stream's queue until something synchronises with it, so a host that reads a result too early,
// or a stream that does not wait for another, sees stale bytes. A kernel's fault is printed, and is then the result
// of every later call, as on a GPU.
//
//   ATCA_STANDIN_LOG         a file that gets a line for each call and for each kernel that runs
//   ATCA_STANDIN_TRAFFIC     1 adds working blocks, bank conflicts and global sectors to a kernel's line
//   ATCA_STANDIN_DRY         1 checks launches but runs no kernel, and every result is zero
//   ATCA_STANDIN_SLOWDOWN    the per cent by which all times are longer
//   ATCA_STANDIN_VERSION     the driver's CUDA version (13000)
//   ATCA_STANDIN_CAPABILITY  the device's compute capability (80)
//   ATCA_STANDIN_MEMORY      the device's bytes (16 GiB)
//   ATCA_STANDIN_FAILED_ALLOCATION, ATCA_STANDIN_FAILED_LAUNCH
//                            the number, from 1, of an allocation that finds no memory, or of a kernel that faults

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "machine.h"

namespace standin {

enum Result {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kIllegalState = 401,
  kNotFound = 500,
  kNotReady = 600,
  kLaunchFailed = 719,
  kCaptureUnsupported = 900,
};

using Task = std::function<void()>;
using Graph = std::vector<Task>;

struct Stream {
  Graph* capture = nullptr;
  std::deque<Task> queue;
};

// One recording of an event. It has a time once its stream has reached it.
struct Mark {
  Stream* stream;
  bool reached = false;
  uint64_t ticks = 0;
};
using Event = std::shared_ptr<Mark>;

long long setting(const char* name, long long otherwise) {
  const char* text = getenv(name);
  return text ? atoll(text) : otherwise;
}

void log(const std::string& line) {
  static FILE* const file = getenv("ATCA_STANDIN_LOG") ? fopen(getenv("ATCA_STANDIN_LOG"), "a") : nullptr;
  if (file) fprintf(file, "%s\n", line.c_str()), fflush(file);
}

namespace {

const bool dry = setting("ATCA_STANDIN_DRY", 0);
std::mutex state_lock;
std::set<Stream*> streams;
std::map<const char*, size_t> pinned;
bool faulted;
long long allocations_made, kernels_run;
char context, module;
thread_local void* current_context;
thread_local bool capturing;

std::map<std::string, Kernel>& kernels() {
  static std::map<std::string, Kernel> all;
  return all;
}

enum Needs { kNothing, kContext, kNoCapture };

Result admit(const char* name, Needs needs) {
  log(name);
  if (needs != kNothing && !current_context) return kInvalidContext;
  if (needs == kNoCapture && capturing) return kCaptureUnsupported;
  return needs != kNothing && faulted ? kLaunchFailed : kSuccess;
}

template <class T, class Value>
Result give(T* target, Value value) {
  *target = value;
  return kSuccess;
}

size_t device_bytes() { return setting("ATCA_STANDIN_MEMORY", 1ll << 34); }

// The handles 0 to 2 name default streams. They are one stream here, which no other waits for by itself.
Stream* named(Stream* stream) {
  static Stream* const default_stream = *streams.insert(new Stream).first;
  return uintptr_t(stream) <= 2 ? default_stream : stream;
}

Result submit(Stream* stream, Task task) {
  stream = named(stream);
  if (!streams.count(stream)) return kInvalidValue;
  stream->capture ? stream->capture->push_back(task) : stream->queue.push_back(task);
  return kSuccess;
}

// Runs a stream's work, as far as a mark if there is one.
Result drain(Stream* stream, const Mark* mark = nullptr) {
  stream = named(stream);
  while (!(mark && mark->reached) && !faulted && !stream->queue.empty()) {
    const Task task = std::move(stream->queue.front());
    stream->queue.pop_front();
    task();
  }
  return faulted ? kLaunchFailed : kSuccess;
}

Result reach(const Event& event) { return event ? drain(event->stream, event.get()) : kSuccess; }

Result drain() {
  for (Stream* stream : streams) drain(stream);
  return faulted ? kLaunchFailed : kSuccess;
}

void copy(void* target, const void* source, size_t bytes) {
  memcpy(target, source, bytes);
  ticks += bytes / 16 + 1;
}

template <class T>
Result destroy(T* object) {
  const Result result = drain();
  delete object;
  return result;
}

bool is_pinned(const void* address, size_t bytes) {
  const char* start = static_cast<const char*>(address);
  auto after = pinned.upper_bound(start);
  return after != pinned.begin() && (--after, start + bytes <= after->first + after->second);
}

}  // namespace

bool register_kernel(Kernel kernel) { return kernels().emplace(kernel.name, kernel).second; }

#define API extern "C" __attribute__((visibility("default"))) Result
#define ENTER(needs)                                   \
  const std::lock_guard<std::mutex> guard(state_lock); \
  if (const Result refusal = admit(__func__, needs)) return refusal

// Devices and contexts.

API cuInit(unsigned) {
  ENTER(kNothing);
  return kSuccess;
}

API cuDriverGetVersion(int* version) {
  ENTER(kNothing);
  return give(version, setting("ATCA_STANDIN_VERSION", 13000));
}

API cuDeviceGetCount(int* count) {
  ENTER(kNothing);
  return give(count, 1);
}

API cuDeviceGet(int* device, int ordinal) {
  ENTER(kNothing);
  return ordinal == 0 ? give(device, 0) : kInvalidDevice;
}

API cuDeviceGetName(char* name, int length, int) {
  ENTER(kNothing);
  snprintf(name, length, "CUDA stand-in (a CPU; its times mean nothing)");
  return kSuccess;
}

API cuDeviceGetAttribute(int* value, int attribute, int) {
  ENTER(kNothing);
  const int capability = setting("ATCA_STANDIN_CAPABILITY", 80);
  const std::map<int, int> known = {
      {13, 1410000},                          // clock, in kHz
      {16, kMultiprocessors}, {36, 1215000},  // memory clock
      {38, 1 << 20},                          // L2 cache: far smaller than an A100's, so that sweeping it is quick
      {75, capability / 10},  {76, capability % 10}, {97, kMostSharedBytes}, {115, 1},  // memory pools
  };
  return known.count(attribute) ? give(value, known.at(attribute)) : kInvalidValue;
}

API cuDevicePrimaryCtxRetain(void** handle, int) {
  ENTER(kNothing);
  return give(handle, &context);
}

API cuDevicePrimaryCtxRelease_v2(int) {
  ENTER(kNothing);
  return drain();
}

API cuCtxGetCurrent(void** handle) {
  ENTER(kNothing);
  return give(handle, current_context);
}

API cuCtxSetCurrent(void* handle) {
  ENTER(kNothing);
  return give(&current_context, handle);
}

API cuCtxSynchronize() {
  ENTER(kNoCapture);
  return drain();
}

// Modules. The image is only checked to be a fatbin, since the kernels are already in this library.

API cuModuleLoadData(void** handle, const void* image) {
  ENTER(kNoCapture);
  return memcmp(image, "\x50\xed\x55\xba", 4) == 0 ? give(handle, &module) : kInvalidImage;
}

API cuModuleUnload(void*) {
  ENTER(kNoCapture);
  return drain();
}

API cuModuleGetFunction(Kernel** kernel, void*, const char* name) {
  ENTER(kContext);
  return kernels().count(name) ? give(kernel, &kernels().at(name)) : kNotFound;
}

API cuFuncGetAttribute(int* value, int attribute, Kernel*) {
  ENTER(kContext);
  constexpr int kStaticSharedBytes = 1;
  return attribute == kStaticSharedBytes ? give(value, 0) : kInvalidValue;
}

API cuFuncSetAttribute(Kernel* kernel, int attribute, int value) {
  ENTER(kContext);
  constexpr int kSharedLimit = 8;
  return attribute == kSharedLimit && value <= kMostSharedBytes ? give(&kernel->shared_limit, value) : kInvalidValue;
}

// Memory.

API cuMemAllocAsync(void** address, size_t bytes, Stream*) {
  ENTER(kNoCapture);
  if (bytes == 0) return kInvalidValue;
  if (++allocations_made == setting("ATCA_STANDIN_FAILED_ALLOCATION", 0)) return kOutOfMemory;
  if (allocated_bytes() + bytes > device_bytes()) return kOutOfMemory;
  return (*address = allocate(bytes, !dry)) ? kSuccess : kOutOfMemory;
}

API cuMemGetInfo_v2(size_t* free, size_t* total) {
  ENTER(kContext);
  *total = device_bytes();
  return give(free, *total - allocated_bytes());
}

API cuMemFreeAsync(void* address, Stream* stream) {
  ENTER(kNoCapture);
  return is_allocated(address, 1) ? submit(stream, [=] { release(address); }) : kInvalidValue;
}

API cuMemHostAlloc(char** address, size_t bytes, unsigned) {
  ENTER(kNoCapture);
  *address = new char[bytes];
  return give(&pinned[*address], bytes);
}

API cuMemFreeHost(char* address) {
  ENTER(kNoCapture);
  const Result result = drain();
  pinned.erase(address);
  delete[] address;
  return result;
}

API cuMemcpyHtoDAsync_v2(void* target, const char* source, size_t bytes, Stream* stream) {
  ENTER(kContext);
  if (!is_allocated(target, bytes)) return kInvalidValue;
  log("upload " + std::to_string(bytes));
  if (is_pinned(source, bytes)) return submit(stream, [=] { copy(target, source, bytes); });
  // The driver has staged pageable memory by the time that it returns.
  return submit(stream, [=, staged = std::string(source, bytes)] { copy(target, staged.data(), bytes); });
}

API cuMemcpyDtoHAsync_v2(void* target, const void* source, size_t bytes, Stream* stream) {
  ENTER(kContext);
  if (!is_allocated(source, bytes)) return kInvalidValue;
  submit(stream, [=] { copy(target, source, bytes), memset(target, 0, dry ? bytes : 0); });
  return is_pinned(target, bytes) ? kSuccess : drain(stream);
}

API cuMemcpyDtoDAsync_v2(void* target, const void* source, size_t bytes, Stream* stream) {
  ENTER(kContext);
  if (!is_allocated(target, bytes) || !is_allocated(source, bytes)) return kInvalidValue;
  return submit(stream, [=] { copy(target, source, bytes); });
}

API cuMemsetD8Async(void* target, unsigned char value, size_t bytes, Stream* stream) {
  ENTER(kContext);
  return is_allocated(target, bytes) ? submit(stream, [=] { memset(target, value, bytes); }) : kInvalidValue;
}

// Streams and events.

API cuStreamCreate(Stream** stream, unsigned) {
  ENTER(kContext);
  return give(stream, *streams.insert(new Stream).first);
}

API cuStreamDestroy_v2(Stream* stream) {
  ENTER(kNoCapture);
  const Result result = destroy(stream);
  streams.erase(stream);
  return result;
}

API cuStreamSynchronize(Stream* stream) {
  ENTER(kNoCapture);
  return drain(stream);
}

API cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  ENTER(kNoCapture);
  return submit(stream, [mark = *event] { reach(mark); });
}

API cuEventCreate(Event** event, unsigned) {
  ENTER(kContext);
  return give(event, new Event);
}

API cuEventDestroy_v2(Event* event) {
  ENTER(kContext);
  delete event;
  return kSuccess;
}

API cuEventRecord(Event* event, Stream* stream) {
  ENTER(kContext);
  *event = std::make_shared<Mark>(Mark{stream});
  return submit(stream, [mark = *event] { mark->reached = true, mark->ticks = ticks; });
}

API cuEventSynchronize(Event* event) {
  ENTER(kNoCapture);
  return reach(*event);
}

API cuEventElapsedTime(float* ms, Event* start, Event* end) {
  ENTER(kNoCapture);
  if (!*start || !*end || !(*start)->reached || !(*end)->reached) return kNotReady;
  return give(ms, ((*end)->ticks - (*start)->ticks) * 1e-8 * (100 + setting("ATCA_STANDIN_SLOWDOWN", 0)));
}

// Launches and graphs.

API cuLaunchKernel(Kernel* kernel, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream* stream, char** args, void**) {
  ENTER(kContext);
  const bool one_axis = grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1;
  const bool threads_fit = threads > 0 && threads % kWarpSize == 0 && threads <= kernel->most_threads;
  if (!one_axis || !threads_fit || int(blocks) <= 0 || shared_bytes > unsigned(kernel->shared_limit)) {
    return kInvalidValue;
  }
  return submit(stream, [=, own = std::vector<char>(args[0], args[0] + kernel->args_bytes)] {
    ticks += blocks;
    const std::string failure = dry ? "" : run(*kernel, {blocks, threads, shared_bytes}, own.data());
    log("kernel " + std::string(kernel->name) + " blocks=" + std::to_string(blocks) + take_traffic());
    faulted = !failure.empty() || ++kernels_run == setting("ATCA_STANDIN_FAILED_LAUNCH", 0);
    if (!failure.empty()) fprintf(stderr, "stand-in: %s\n", failure.c_str());
  });
}

API cuStreamBeginCapture_v2(Stream* stream, int) {
  ENTER(kNoCapture);
  capturing = true;
  return give(&stream->capture, new Graph);
}

API cuStreamEndCapture(Stream* stream, Graph** graph) {
  ENTER(kContext);
  if (!stream->capture) return kIllegalState;
  capturing = false;
  return give(graph, std::exchange(stream->capture, nullptr));
}

API cuGraphInstantiateWithFlags(Graph** instance, Graph* graph, unsigned long long) {
  ENTER(kContext);
  return give(instance, new Graph(*graph));
}

API cuGraphLaunch(Graph* instance, Stream* stream) {
  ENTER(kNoCapture);
  for (const Task& task : *instance) submit(stream, task);
  return kSuccess;
}

API cuGraphDestroy(Graph* graph) {
  ENTER(kContext);
  return destroy(graph);
}

API cuGraphExecDestroy(Graph* instance) {
  ENTER(kContext);
  return destroy(instance);
}

// Further calls that the cust crate makes.

API cuGetErrorString(Result, const char** text) { return give(text, "an error of the stand-in"); }

API cuStreamCreateWithPriority(Stream** stream, unsigned flags, int) { return cuStreamCreate(stream, flags); }

API cuMemAlloc_v2(void** address, size_t bytes) { return cuMemAllocAsync(address, bytes, nullptr); }

API cuMemFree_v2(void* address) {
  const Result result = cuCtxSynchronize();
  return result ? result : cuMemFreeAsync(address, nullptr);
}

}  // namespace standin

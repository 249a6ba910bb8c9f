// The part of the CUDA driver API that the engine calls, with the real driver's rules.
//
// Work waits in its stream's queue until something synchronises with it, so a host that reads a result too early,
// or a stream that does not wait for another, sees stale bytes. A kernel's fault is printed, and is then the result
// of every later call, as on a GPU. The use of a handle that has been destroyed aborts the process.
//
//   ATCA_STANDIN_SASS        1 executes the machine code in the module's fatbin, in place of the kernels' sources
//   ATCA_STANDIN_LOG         a file that gets a line for each call and for each kernel that runs
//   ATCA_STANDIN_TRAFFIC     1 adds working blocks, bank conflicts and global sectors to a kernel's line
//   ATCA_STANDIN_DRY         1 checks launches but runs no kernel, and every result is zero
//   ATCA_STANDIN_SLOWDOWN    the per cent by which all times are longer
//   ATCA_STANDIN_VERSION     the driver's CUDA version (13000)
//   ATCA_STANDIN_DEVICES     the number of devices (1)
//   ATCA_STANDIN_CAPABILITY  their compute capability (80); 90 brings an H100's limits and machine code
//   ATCA_STANDIN_SMS         their multiprocessors; with few, small cases go round their grid-stride loops
//   ATCA_STANDIN_MEMORY      the bytes that they have together (16 GiB)
//   ATCA_STANDIN_FAILED_ALLOCATION, ATCA_STANDIN_FAILED_LAUNCH
//                            the number, from 1, of an allocation that finds no memory, or of a kernel that faults
//
// Only on the sources:
//   ATCA_STANDIN_REGISTERS   a file from `cuobjdump -res-usage`; without it, registers do not limit occupancy
//   ATCA_STANDIN_WRONG       a kernel that stores a wrong value in the first word that it writes
//
// Only on machine code, where a kernel's line counts the tensor instructions that no launch has run yet, and its
// traffic is its bank conflicts and the largest value that it rounded to f16:
//   ATCA_STANDIN_REVERSED    1 runs blocks, warps and the sides of a branch in the opposite order
//   ATCA_STANDIN_ROUGH       a seed for errors of the PTX ISA's size in special functions; sums round toward zero
//   ATCA_STANDIN_REPLACEMENTS  a fatbin whose kernels replace those of the same names
#pragma once

#include <deque>
#include <functional>
#include <mutex>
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
  kInvalidHandle = 400,
  kIllegalState = 401,
  kNotFound = 500,
  kNotReady = 600,
  kLaunchFailed = 719,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
};

// A device's primary context.
struct Context {
  int device;
};

using Task = std::function<void()>;

struct Graph {
  Context* context;
  std::vector<Task> nodes;
};

struct Stream {
  Context* context;
  std::deque<Task> queue;
  Graph* capture = nullptr;
  bool capture_is_broken = false;
};

// devices.cpp

extern const bool dry;
extern std::mutex state_lock;
extern bool faulted;

// The calling thread's, or null.
Context* current_context();

enum Needs { kNothing, kContext, kNoCapture };
// Logs a call, and refuses it if the thread lacks what it needs. It aborts if one of the handles was destroyed.
Result admit(const char* name, Needs needs, std::initializer_list<const void*> handles);
// The object is never freed, so that no later one takes its address.
Result destroy(const void* handle);

// streams.cpp

extern thread_local bool capturing;

// The stream that a handle names, or null if there is none.
Stream* named(Stream* handle);
Result submit(Stream* handle, Task task);
// Runs a stream's work.
Result drain(Stream* handle);
// Runs the work of all of a context's streams.
Result drain(Context* context);

template <class T, class Value>
Result give(T* target, Value value) {
  *target = value;
  return kSuccess;
}

#define API extern "C" __attribute__((visibility("default"))) Result
#define ENTER(needs, ...)                              \
  const std::lock_guard<std::mutex> guard(state_lock); \
  if (const Result refusal = admit(__func__, needs, {__VA_ARGS__})) return refusal

}  // namespace standin

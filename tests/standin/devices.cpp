// Devices, their contexts, and each thread's stack of them.

#include <cstdio>
#include <cstdlib>
#include <map>
#include <set>

#include "driver.h"

namespace standin {

long long setting(const char* name, long long otherwise) {
  const char* text = getenv(name);
  return text ? atoll(text) : otherwise;
}

void log(const std::string& line) {
  static FILE* const file = getenv("ATCA_STANDIN_LOG") ? fopen(getenv("ATCA_STANDIN_LOG"), "a") : nullptr;
  if (file) fprintf(file, "%s\n", line.c_str()), fflush(file);
}

const bool dry = setting("ATCA_STANDIN_DRY", 0);
const Chip chip = [] {
  const int capability = setting("ATCA_STANDIN_CAPABILITY", 80);
  const bool is_h100 = capability >= 90;
  return Chip{capability, int(setting("ATCA_STANDIN_SMS", is_h100 ? 132 : 108)), (is_h100 ? 228 : 164) * 1024};
}();
std::mutex state_lock;
bool faulted;

namespace {

const int device_count = setting("ATCA_STANDIN_DEVICES", 1);
thread_local std::vector<Context*> context_stack;
auto& destroyed = *new std::set<const void*>;  // calls still come while the process exits

bool exists(int device) { return device >= 0 && device < device_count; }

Context* primary_context(int device) {
  static std::map<int, Context> contexts;
  return &contexts.try_emplace(device, Context{device}).first->second;
}

}  // namespace

Context* current_context() { return context_stack.empty() ? nullptr : context_stack.back(); }

Result destroy(const void* handle) {
  destroyed.insert(handle);
  return kSuccess;
}

Result admit(const char* name, Needs needs, std::initializer_list<const void*> handles) {
  log(name);
  for (const void* handle : handles) {
    if (!destroyed.count(handle)) continue;
    fprintf(stderr, "stand-in: %s was given a handle that has been destroyed\n", name);
    abort();
  }
  if (needs != kNothing && !current_context()) return kInvalidContext;
  if (needs == kNoCapture && capturing) return kCaptureUnsupported;
  return needs != kNothing && faulted ? kLaunchFailed : kSuccess;
}

API cuInit(unsigned) {
  ENTER(kNothing);
  return kSuccess;
}

API cuDriverGetVersion(int* version) {
  ENTER(kNothing);
  return give(version, setting("ATCA_STANDIN_VERSION", 13000));
}

API cuGetErrorString(Result, const char** text) { return give(text, "an error of the stand-in"); }

API cuDeviceGetCount(int* count) {
  ENTER(kNothing);
  return give(count, device_count);
}

API cuDeviceGet(int* device, int ordinal) {
  ENTER(kNothing);
  return exists(ordinal) ? give(device, ordinal) : kInvalidDevice;
}

API cuDeviceGetName(char* name, int length, int) {
  ENTER(kNothing);
  snprintf(name, length, "CUDA stand-in (a CPU; its times mean nothing)");
  return kSuccess;
}

API cuDeviceGetAttribute(int* value, int attribute, int) {
  ENTER(kNothing);
  const std::map<int, int> known = {
      {13, 1410000},                    // clock, in kHz
      {16, chip.multiprocessors},       // their number
      {36, 1215000},                    // memory clock
      {38, 1 << 20},                    // L2 cache: far smaller than an A100's, so that sweeping it is quick
      {75, chip.capability / 10},       // major
      {76, chip.capability % 10},       // minor
      {97, chip.block_shared_bytes()},  // for a kernel that opts in
      {115, 1},                         // memory pools
  };
  return known.count(attribute) ? give(value, known.at(attribute)) : kInvalidValue;
}

API cuDevicePrimaryCtxRetain(Context** context, int device) {
  ENTER(kNothing);
  return exists(device) ? give(context, primary_context(device)) : kInvalidDevice;
}

API cuDevicePrimaryCtxRelease_v2(int device) {
  ENTER(kNothing);
  return drain(primary_context(device));
}

API cuCtxGetCurrent(Context** context) {
  ENTER(kNothing);
  return give(context, current_context());
}

API cuCtxGetDevice(int* device) {
  ENTER(kContext);
  return give(device, current_context()->device);
}

// Replaces the top of the stack. Null only removes it.
API cuCtxSetCurrent(Context* context) {
  ENTER(kNothing);
  if (current_context()) context_stack.pop_back();
  if (context) context_stack.push_back(context);
  return kSuccess;
}

API cuCtxPushCurrent_v2(Context* context) {
  ENTER(kNothing);
  if (!context) return kInvalidContext;
  context_stack.push_back(context);
  return kSuccess;
}

API cuCtxPopCurrent_v2(Context** context) {
  ENTER(kNothing);
  if (!current_context()) return kInvalidContext;
  if (context) *context = current_context();
  context_stack.pop_back();
  return kSuccess;
}

}  // namespace standin

// Allocations and copies.

#include <cstdio>
#include <cstring>
#include <map>

#include "driver.h"

namespace standin {
namespace {

std::map<const char*, size_t> pinned;
long long allocations_made;

size_t device_bytes() { return setting("ATCA_STANDIN_MEMORY", 1ll << 34); }

bool is_pinned(const void* address, size_t bytes) {
  const char* start = static_cast<const char*>(address);
  auto after = pinned.upper_bound(start);
  return after != pinned.begin() && (--after, start + bytes <= after->first + after->second);
}

// Whether device memory that was there when a copy was queued is there when it runs.
bool is_still_allocated(const void* address, size_t bytes) {
  if (is_allocated(address, bytes)) return true;
  fprintf(stderr, "stand-in: a copy uses memory that was freed before its stream reached it\n");
  faulted = true;
  return false;
}

void copy(void* target, const void* source, size_t bytes) {
  memcpy(target, source, bytes);
  ticks += bytes / 16 + 1;
}

}  // namespace

API cuMemAllocAsync(void** address, size_t bytes, Stream* stream) {
  ENTER(kNoCapture, stream);
  if (bytes == 0) return kInvalidValue;
  if (!named(stream)) return kInvalidHandle;
  if (++allocations_made == setting("ATCA_STANDIN_FAILED_ALLOCATION", 0)) return kOutOfMemory;
  if (allocated_bytes() + bytes > device_bytes()) return kOutOfMemory;
  return (*address = allocate(bytes, named(stream)->context->device, !dry)) ? kSuccess : kOutOfMemory;
}

// A pool is only a handle here. It keeps no memory back.
struct Pool {};

API cuMemPoolCreate(Pool** pool, const void*) {
  ENTER(kContext);
  return give(pool, new Pool);
}

API cuMemPoolSetAttribute(Pool* pool, int attribute, const uint64_t* value) {
  ENTER(kContext, pool);
  constexpr int kReleaseThreshold = 4;
  if (attribute != kReleaseThreshold) return kInvalidValue;
  log("pool keeps " + std::to_string(*value));
  return kSuccess;
}

// Its allocations stay valid until they are freed.
API cuMemPoolDestroy(Pool* pool) {
  ENTER(kContext, pool);
  return destroy(pool);
}

API cuMemAllocFromPoolAsync(void** address, size_t bytes, Pool* pool, Stream* stream) {
  {
    ENTER(kNoCapture, pool, stream);
  }
  return cuMemAllocAsync(address, bytes, stream);
}

API cuMemAlloc_v2(void** address, size_t bytes) { return cuMemAllocAsync(address, bytes, nullptr); }

API cuMemGetInfo_v2(size_t* free, size_t* total) {
  ENTER(kContext);
  *total = device_bytes();
  return give(free, *total - allocated_bytes());
}

// An idle stream frees at once, which is the worst that can happen to another stream that still needs the memory.
API cuMemFreeAsync(void* address, Stream* stream) {
  ENTER(kNoCapture, stream);
  if (!is_allocated(address, 1)) return kInvalidValue;
  if (named(stream) && named(stream)->queue.empty()) return release(address) ? kSuccess : kInvalidValue;
  return submit(stream, [=] { release(address); });
}

API cuCtxSynchronize();

API cuMemFree_v2(void* address) {
  const Result result = cuCtxSynchronize();
  return result ? result : cuMemFreeAsync(address, nullptr);
}

API cuMemHostAlloc(char** address, size_t bytes, unsigned) {
  ENTER(kNoCapture);
  *address = new char[bytes];
  return give(&pinned[*address], bytes);
}

API cuMemFreeHost(char* address) {
  ENTER(kNoCapture);
  const Result result = drain(current_context());
  pinned.erase(address);
  delete[] address;
  return result;
}

API cuMemcpyHtoDAsync_v2(void* target, const char* source, size_t bytes, Stream* stream) {
  ENTER(kContext, stream);
  if (!is_allocated(target, bytes)) return kInvalidValue;
  log("upload " + std::to_string(bytes));
  // The driver has staged pageable memory by the time that it returns.
  const bool direct = is_pinned(source, bytes);
  return submit(stream, [=, staged = std::string(source, direct ? 0 : bytes)] {
    if (is_still_allocated(target, bytes)) copy(target, direct ? source : staged.data(), bytes);
  });
}

API cuMemcpyDtoHAsync_v2(void* target, const void* source, size_t bytes, Stream* stream) {
  ENTER(kContext, stream);
  if (!is_allocated(source, bytes)) return kInvalidValue;
  const Result result = submit(stream, [=] {
    if (is_still_allocated(source, bytes)) copy(target, source, bytes);
    if (dry) memset(target, 0, bytes);
  });
  return result || is_pinned(target, bytes) ? result : drain(stream);
}

API cuMemcpyDtoDAsync_v2(void* target, const void* source, size_t bytes, Stream* stream) {
  ENTER(kContext, stream);
  if (!is_allocated(target, bytes) || !is_allocated(source, bytes)) return kInvalidValue;
  return submit(stream, [=] {
    if (is_still_allocated(target, bytes) && is_still_allocated(source, bytes)) copy(target, source, bytes);
  });
}

API cuMemsetD8Async(void* target, unsigned char value, size_t bytes, Stream* stream) {
  ENTER(kContext, stream);
  if (!is_allocated(target, bytes)) return kInvalidValue;
  return submit(stream, [=] {
    if (is_still_allocated(target, bytes)) memset(target, value, bytes);
  });
}

}  // namespace standin

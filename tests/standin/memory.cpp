// Global and shared memory, and the check of every access that a kernel makes.
//
// Kernels are compiled with -fsanitize=thread and linked against the hooks at the end of this file, so each load
// and store comes here first. It must be aligned and in bounds. Each word remembers who last wrote and read it,
// which finds races exactly: two accesses are ordered only if one thread made both, or a barrier or the end of a
// launch lies between them.

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

#include "machine.h"

// The linker's marks for the ends of this library, which holds the built-in variables and the constants.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

namespace standin {
namespace {

constexpr size_t kWord = 4;
constexpr size_t kCopyBytes = 16;
// On each side of an allocation, so that an overrun does not land in the next one.
constexpr size_t kGapBytes = 1 << 20;
// An allocation starts this far before a multiple of 4 GiB, so an address that loses a carry is out of bounds. It is
// aligned to 256 bytes, and no more.
constexpr size_t kLeadBytes = 768;
// NaN as a half, a float and a double, and out of range as an index.
constexpr int kPoison = 0xff;

// An interval is the part of one block between two barriers. They are numbered in the order that they run. A stamp
// is an interval and then 16 bits of a thread, so that stamps are ordered as their intervals are.
using Stamp = int64_t;
typedef Stamp FourStamps __attribute__((vector_size(4 * sizeof(Stamp))));
constexpr Stamp stamp_of(uint64_t interval, unsigned thread) { return interval << 16 | thread; }
constexpr unsigned kSeveralThreads = 0xffff, kAtomically = 0xfffe, kInFlight = 0xfffd;

struct Region {
  char* start;
  size_t bytes;
  Stamp *written, *read;  // the last of each for each word
  int device;

  bool holds(const void* address, size_t length) const {
    const size_t offset = uintptr_t(address) - uintptr_t(start);
    return offset <= bytes && length <= bytes - offset;
  }
  size_t word_of(const void* address) const { return (uintptr_t(address) - uintptr_t(start)) / kWord; }
};

struct Copy {
  void* target;
  const void* source;  // null for zeros
  size_t group;
};

struct Copies {
  std::vector<Copy> in_flight;
  size_t committed;
  bool pipelined;
};

std::map<const char*, Region> allocations;
size_t total_bytes;
// A kernel alternates among a few allocations.
Region recent[4];
unsigned next_recent;
Region arguments, shared;
uint64_t interval, block_start, launch_start;
Copies copies[kMaxThreads];
int running_device;
const void* first_store;

// Maps zeros, with the byte at `boundary` on a multiple of 4 GiB. That offset must be a multiple of the page size.
char* map_zeros(size_t bytes, size_t boundary) {
  constexpr size_t kCarry = size_t(1) << 32;
  void* reserved = mmap(nullptr, bytes + kCarry, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (reserved == MAP_FAILED) return nullptr;
  const size_t lead = -(uintptr_t(reserved) + boundary) % kCarry;
  char* start = static_cast<char*>(reserved) + lead;
  munmap(reserved, lead);
  munmap(start + bytes, kCarry - lead);
  return mprotect(start, bytes, PROT_READ | PROT_WRITE) == 0 ? start : nullptr;
}

// Rounded up, so that the stamps are aligned as their words are.
size_t words_in(size_t bytes) { return (bytes / (8 * kWord) + 1) * 8; }

size_t mapped_bytes(size_t bytes) {
  const size_t with_stamps = words_in(bytes) * (kWord + 2 * sizeof(Stamp));
  return (with_stamps / kGapBytes + 3) * kGapBytes;
}

Region make_region(size_t bytes) {
  char* mapping = map_zeros(mapped_bytes(bytes), kGapBytes);
  if (!mapping) return {};
  Stamp* stamps = reinterpret_cast<Stamp*>(mapping + 2 * kGapBytes + words_in(bytes) * kWord);
  return {mapping + kGapBytes - kLeadBytes, bytes, stamps, stamps + words_in(bytes)};
}

const Region* find(const void* address, size_t bytes) {
  for (const Region& region : recent) {
    if (region.holds(address, bytes)) return &region;
  }
  auto after = allocations.upper_bound(static_cast<const char*>(address));
  if (after == allocations.begin() || !(--after)->second.holds(address, bytes)) return nullptr;
  return &(recent[next_recent++ % std::size(recent)] = after->second);
}

enum Kind { kRead, kWrite };

[[noreturn, gnu::cold]] void refuse(Kind kind, const char* what) {
  fault((kind == kRead ? "reads " : "writes ") + std::string(what));
}

inline bool any(bool condition) { return condition; }
inline bool any(FourStamps conditions) { return conditions[0] | conditions[1] | conditions[2] | conditions[3]; }

// Checks and stamps one word, or four at once. `since` is the first interval whose accesses are not already ordered
// before this one.
template <class Stamps>
[[gnu::always_inline]] inline void record_words(Stamps& written, Stamps& read, Kind kind, uint64_t since,
                                                unsigned thread) {
  const Stamp own = stamp_of(interval, thread);
  const auto other_block = [&](Stamps stamp) {
    return (stamp >= stamp_of(since, 0)) & (stamp < stamp_of(block_start, 0));
  };
  const auto other_thread = [&](Stamps stamp) { return (stamp >= stamp_of(interval, 0)) & (stamp != own); };
  const auto in_flight = (written & 0xffff) == kInFlight;
  if (any(in_flight | other_thread(written) | other_block(written))) {
    if (any(in_flight)) refuse(kind, "the target of an asynchronous copy before its wait");
    if (any(other_thread(written))) refuse(kind, "what another thread wrote, with no barrier between");
    refuse(kind, "what another block of the same launch wrote");
  }
  if (kind == kWrite) {
    if (any(other_thread(read))) refuse(kind, "what another thread read, with no barrier between");
    if (any(other_block(read))) refuse(kind, "what another block of the same launch read");
    written = Stamps{} + own;
  } else {
    const Stamps reader = other_thread(read) ? Stamps{} + stamp_of(interval, kSeveralThreads) : Stamps{} + own;
    read = other_block(read) ? read : reader;
  }
}

[[gnu::always_inline]] inline void record(const Region& region, const void* address, size_t bytes, Kind kind,
                                          uint64_t since, unsigned thread) {
  const size_t first = region.word_of(address);
  if (bytes == 4 * kWord && first % 4 == 0) {
    return record_words(*reinterpret_cast<FourStamps*>(region.written + first),
                        *reinterpret_cast<FourStamps*>(region.read + first), kind, since, thread);
  }
  for (size_t word = first; word < first + (bytes + kWord - 1) / kWord; ++word) {
    record_words(region.written[word], region.read[word], kind, since, thread);
  }
}

void check_alignment(const void* address, size_t alignment, Kind kind) {
  if (uintptr_t(address) & (alignment - 1)) refuse(kind, "a misaligned address");
}

inline void spend(const void* instruction, const void* address, size_t bytes, bool in_shared, Kind kind,
                  bool matrix = false) {
  ++ticks;
  if (counts_traffic)
    note({instruction, address, bytes, in_shared, kind == kWrite, copies[position.thread.x].pipelined, matrix});
}

[[gnu::always_inline]] inline void access_shared(const void* instruction, const void* address, size_t bytes, Kind kind,
                                                 unsigned thread, bool matrix = false) {
  if (!shared.holds(address, bytes)) refuse(kind, "out of bounds in shared memory");
  record(shared, address, bytes, kind, block_start, thread);
  spend(instruction, address, bytes, true, kind, matrix);
}

[[gnu::always_inline]] inline void access_global(const void* instruction, const void* address, size_t bytes,
                                                 Kind kind) {
  const Region* region = find(address, bytes);
  if (!region) refuse(kind, "out of bounds in global memory");
  if (region->device != running_device) refuse(kind, "another device's memory");
  if (kind == kWrite && !first_store) first_store = address;
  record(*region, address, bytes, kind, launch_start, position.thread.x);
  spend(instruction, address, bytes, false, kind);
}

// Inlined, so that the return address is the kernel's instruction.
[[gnu::always_inline]] inline void access(const void* address, size_t bytes, size_t alignment, Kind kind) {
  const bool in_library = address >= __ehdr_start && address < _end;
  if (in_library && (kind == kRead || is_on_a_stack(address))) return;
  if (kind == kRead && arguments.holds(address, bytes)) return;
  check_alignment(address, alignment, kind);
  if (uintptr_t(address) - uintptr_t(shared.start - kGapBytes) < 2 * kGapBytes) {
    return access_shared(__builtin_return_address(0), address, bytes, kind, position.thread.x);
  }
  access_global(__builtin_return_address(0), address, bytes, kind);
}

}  // namespace

void* allocate(size_t bytes, int device, bool poisoned) {
  Region region = make_region(bytes);
  if (!region.start) return nullptr;
  region.device = device;
  if (poisoned) memset(region.start, kPoison, bytes);
  allocations[region.start] = region;
  total_bytes += bytes;
  return region.start;
}

bool release(void* address) {
  const auto entry = allocations.extract(static_cast<const char*>(address));
  if (!entry) return false;
  munmap(entry.mapped().start + kLeadBytes - kGapBytes, mapped_bytes(entry.mapped().bytes));
  total_bytes -= entry.mapped().bytes;
  for (Region& region : recent) region = {};
  return true;
}

bool is_allocated(const void* address, size_t bytes) { return find(address, bytes); }

Span allocation_at(const void* address) {
  const Region* region = find(address, 1);
  return region ? Span{region->start, region->bytes, region->device} : Span{};
}

size_t allocated_bytes() { return total_bytes; }

void begin_launch(int device, const void* args, size_t args_bytes, size_t shared_bytes) {
  running_device = device;
  first_store = nullptr;
  if (!shared.start) shared = make_region(chip.shared_bytes);
  shared.bytes = shared_bytes;
  arguments = {static_cast<char*>(const_cast<void*>(args)), args_bytes};
  launch_start = ++interval;
}

void begin_block() {
  memset(shared.start, kPoison, shared.bytes);
  block_start = ++interval;
}

void pass_barrier() { ++interval; }

void end_thread() {
  if (!copies[position.thread.x].in_flight.empty()) fault("ends before the wait for an asynchronous copy");
}

void spoil_first_store() {
  constexpr uint32_t kLargeInEveryPrecision = 0x60006000;
  if (first_store) memcpy(const_cast<void*>(first_store), &kLargeInEveryPrecision, kWord);
}

char* shared_memory() { return shared.start; }

void read_matrix_row(const void* address, const void* instruction) {
  constexpr size_t kRowBytes = 16;
  check_alignment(address, kRowBytes, kRead);
  access_shared(instruction, address, kRowBytes, kRead, position.thread.x, true);
}

void increment_shared(uint32_t* counter) {
  access_shared(__builtin_return_address(0), counter, kWord, kWrite, kAtomically);
  ++*counter;
}

bool arrive_last(uint32_t* counter) {
  if (!find(counter, kWord)) refuse(kWrite, "out of bounds in global memory");
  if (++*counter != position.grid.x) return false;
  *counter = 0;
  launch_start = block_start;  // what the other blocks did is now ordered before this one
  return true;
}

void copy_async(void* target, const void* source, bool real) {
  check_alignment(source, kCopyBytes, kRead);
  check_alignment(target, kCopyBytes, kWrite);
  if (real) access_global(__builtin_return_address(0), source, kCopyBytes, kRead);
  copies[position.thread.x].pipelined = true;
  access_shared(__builtin_return_address(0), target, kCopyBytes, kWrite, position.thread.x);
  std::fill_n(shared.written + shared.word_of(target), kCopyBytes / kWord, stamp_of(interval, kInFlight));
  Copies& own = copies[position.thread.x];
  own.in_flight.push_back({target, real ? source : nullptr, own.committed});
}

void commit_copies() { ++copies[position.thread.x].committed; }

void wait_for_copies(size_t pending) {
  Copies& own = copies[position.thread.x];
  auto copy = own.in_flight.begin();
  for (; copy != own.in_flight.end() && copy->group + pending < own.committed; ++copy) {
    copy->source ? memcpy(copy->target, copy->source, kCopyBytes) : memset(copy->target, 0, kCopyBytes);
    std::fill_n(shared.written + shared.word_of(copy->target), kCopyBytes / kWord,
                stamp_of(interval, position.thread.x));
  }
  own.in_flight.erase(own.in_flight.begin(), copy);
  own.pipelined &= pending > 0;
}

#define STANDIN_HOOKS(bytes)                                                                  \
  extern "C" void __tsan_read##bytes(void* address) { access(address, bytes, bytes, kRead); } \
  extern "C" void __tsan_write##bytes(void* address) { access(address, bytes, bytes, kWrite); }

STANDIN_HOOKS(1)
STANDIN_HOOKS(2)
STANDIN_HOOKS(4)
STANDIN_HOOKS(8)
STANDIN_HOOKS(16)

// Copies of whole structs.
extern "C" void __tsan_read_range(void* address, size_t bytes) { access(address, bytes, 1, kRead); }
extern "C" void __tsan_write_range(void* address, size_t bytes) { access(address, bytes, 1, kWrite); }
extern "C" void __tsan_init() {}

}  // namespace standin

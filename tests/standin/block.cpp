// Runs a launch: blocks one at a time in shuffled order, and each thread as a fiber.
//
// A warp runs as far as it can, to the next barrier or to its end, before another starts. That is the order in
// which a missing barrier does most harm.

#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "machine.h"

namespace standin {

Position position;
uint64_t ticks;

namespace {

constexpr size_t kStackBytes = 64 * 1024;

// What __builtin_setjmp saves. Unlike swapcontext, it makes no system call.
using Registers = void* [5];

enum class State { kReady, kAtCollective, kAtBarrier, kDone };

struct Fiber {
  Registers context;
  State state;
  Collective collective;
};

alignas(64) char stacks[kMaxThreads][kStackBytes + 64];  // the odd size spreads them over the cache's sets
Fiber fibers[kMaxThreads];
void* operands[kMaxThreads];
unsigned made_fibers;
Registers scheduler;

const Kernel* kernel;
const void* kernel_args;
std::string failure;
bool votes, outcome;
std::mt19937 shuffler;

[[noreturn, gnu::noinline]] void jump(Registers& to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] void transfer(Registers& from, Registers& to) {
  if (!__builtin_setjmp(from)) jump(to);
}

// Hands over to the warp's next lane, or after the last one to the scheduler.
void park(State state) {
  Fiber& fiber = fibers[position.thread.x];
  fiber.state = state;
  ++ticks;
  while (++position.thread.x % kWarpSize != 0) {
    if (fibers[position.thread.x].state == State::kReady) {
      return transfer(fiber.context, fibers[position.thread.x].context);
    }
  }
  transfer(fiber.context, scheduler);
}

void fiber_main() {
  transfer(fibers[made_fibers].context, scheduler);
  for (;;) {
    kernel->body(kernel_args);
    end_thread();
    park(State::kDone);
  }
}

// Starts one more fiber, and leaves it parked before its first kernel.
[[gnu::noinline]] void make_fiber() {
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stacks[made_fibers], 0, kStackBytes};
  makecontext(&start, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&start);
  ++made_fibers;
}

[[gnu::noinline]] void run_collective(unsigned first) {
  if (!__builtin_setjmp(scheduler)) fibers[first].collective(operands + first);
}

void run_warp(unsigned first) {
  Fiber *begin = fibers + first, *end = begin + kWarpSize;
  for (;;) {
    Fiber* ready = std::find_if(begin, end, [](Fiber& lane) { return lane.state == State::kReady; });
    if (ready == end) return;
    position.thread.x = ready - fibers;
    transfer(scheduler, ready->context);
    if (counts_traffic) settle_warp();
    const auto waits = [](Fiber& lane) { return lane.state == State::kAtCollective; };
    if (!failure.empty() || std::none_of(begin, end, waits)) return;
    if (!std::all_of(begin, end, [&](Fiber& lane) { return waits(lane) && lane.collective == begin->collective; })) {
      failure = "only part of a warp reached a warp-wide instruction";
      return;
    }
    position.thread.x = first;
    run_collective(first);
    if (!failure.empty()) return;
    std::for_each(begin, end, [](Fiber& lane) { lane.state = State::kReady; });
  }
}

void run_block(unsigned threads) {
  std::vector<unsigned> warps(threads / kWarpSize);
  std::iota(warps.begin(), warps.end(), 0);
  std::for_each(fibers, fibers + threads, [](Fiber& fiber) { fiber.state = State::kReady; });
  begin_block();
  for (bool waiting = true; waiting;) {
    std::shuffle(warps.begin(), warps.end(), shuffler);
    for (unsigned warp : warps) {
      run_warp(warp * kWarpSize);
      if (!failure.empty()) return;
    }
    waiting = false;
    for (Fiber* fiber = fibers; fiber < fibers + threads; ++fiber) {
      if (fiber->state == State::kAtBarrier) fiber->state = State::kReady, waiting = true;
    }
    outcome = votes;
    votes = false;
    pass_barrier();
  }
}

}  // namespace

std::string run(const Kernel& launched, LaunchShape shape, int device, const void* args) {
  while (made_fibers < shape.threads) make_fiber();
  kernel = &launched, kernel_args = args;
  position.grid.x = shape.blocks;
  begin_launch(device, args, launched.args_bytes, shape.shared_bytes);
  std::vector<unsigned> blocks(shape.blocks);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), shuffler);
  for (unsigned block : blocks) {
    position.block.x = block;
    run_block(shape.threads);
    // The fibers are stuck in the kernel, but a fault is final, so they are not needed again.
    if (!failure.empty()) return launched.name + (", block " + std::to_string(block)) + ": " + failure;
  }
  return {};
}

void fault(const std::string& what) {
  failure = "thread " + std::to_string(position.thread.x) + " " + what;
  jump(scheduler);
}

bool barrier(bool vote) {
  votes |= vote;
  park(State::kAtBarrier);
  return outcome;
}

void meet(Collective collective, void* operand) {
  fibers[position.thread.x].collective = collective;
  operands[position.thread.x] = operand;
  park(State::kAtCollective);
}

bool is_on_a_stack(const void* address) { return uintptr_t(address) - uintptr_t(stacks) < sizeof(stacks); }

}  // namespace standin

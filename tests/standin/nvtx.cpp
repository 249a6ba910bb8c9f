// Logs NVTX ranges, as a profiler would receive them. NVTX_INJECTION64_PATH must name this library.

#include "machine.h"

namespace {

using Function = void (*)();

struct Callbacks {
  size_t bytes;
  int (*functions_of)(int module, Function*** table, unsigned* length);
};

int push(const char* name) { return standin::log("range " + std::string(name)), 0; }

int pop() { return standin::log("end of range"), 0; }

}  // namespace

// The numbers are those of NVTX's nvtxTypes.h.
extern "C" __attribute__((visibility("default"))) int InitializeInjectionNvtx2(const void* (*export_table)(uint32_t)) {
  constexpr int kCallbacks = 1, kCore = 1, kRangePush = 9, kRangePop = 11;
  Function** table;
  unsigned length;
  if (!static_cast<const Callbacks*>(export_table(kCallbacks))->functions_of(kCore, &table, &length)) return 0;
  *table[kRangePush] = reinterpret_cast<Function>(push);
  *table[kRangePop] = reinterpret_cast<Function>(pop);
  return 1;
}

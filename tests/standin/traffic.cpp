// Counts bank conflicts and global sectors, by the rules of an A100, and the blocks that store a result.
//
// Lanes run one after another, so the n-th time that each reaches an instruction is taken as one request.

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "machine.h"

namespace standin {

const bool counts_traffic = setting("ATCA_STANDIN_TRAFFIC", 0);

namespace {

constexpr uintptr_t kBanks = 32, kBankBytes = 4, kSectorBytes = 32;

struct Request {
  Access first;
  uintptr_t addresses[kWarpSize];  // zero for a lane that takes no part
};

struct Instruction {
  size_t visits[kWarpSize];
  std::vector<Request> requests;
};

std::map<std::pair<const void*, bool>, Instruction> instructions;
std::set<unsigned> working_blocks;
struct {
  size_t conflicts, loop_conflicts, matrix_conflicts, sectors, ideal_sectors;
} counts;

std::vector<uintptr_t> distinct_units(const uintptr_t* addresses, size_t lanes, size_t bytes, uintptr_t unit) {
  std::vector<uintptr_t> units;
  for (const uintptr_t* address = addresses; address < addresses + lanes; ++address) {
    for (uintptr_t index = *address / unit; *address && index * unit < *address + bytes; ++index)
      units.push_back(index);
  }
  std::sort(units.begin(), units.end());
  units.erase(std::unique(units.begin(), units.end()), units.end());
  return units;
}

// The banks serve 128 bytes at a time: a whole warp's words, or the 16-byte accesses of eight lanes.
size_t conflicts_of(const Request& request) {
  const size_t lanes = kBanks * kBankBytes / std::clamp<size_t>(request.first.bytes, kBankBytes, 16);
  size_t conflicts = 0;
  for (size_t first = 0; first + lanes <= kWarpSize; first += lanes) {
    size_t words[kBanks] = {}, most = 1;
    for (uintptr_t word : distinct_units(request.addresses + first, lanes, request.first.bytes, kBankBytes)) {
      most = std::max(most, ++words[word % kBanks]);
    }
    conflicts += most - 1;
  }
  return conflicts;
}

void count(const Request& request) {
  if (request.first.shared) {
    const size_t conflicts = conflicts_of(request);
    counts.conflicts += conflicts;
    counts.loop_conflicts += request.first.pipelined ? conflicts : 0;
    counts.matrix_conflicts += request.first.matrix ? conflicts : 0;
    return;
  }
  const size_t bytes = request.first.bytes, unit = std::min(bytes & -bytes, kSectorBytes);
  counts.sectors += distinct_units(request.addresses, kWarpSize, bytes, kSectorBytes).size();
  const size_t wanted = distinct_units(request.addresses, kWarpSize, bytes, unit).size() * unit;
  counts.ideal_sectors += (wanted + kSectorBytes - 1) / kSectorBytes;
}

}  // namespace

void note(Access access) {
  Instruction& instruction = instructions[{access.instruction, access.shared}];
  const size_t lane = position.thread.x % kWarpSize, visit = instruction.visits[lane]++;
  if (visit == instruction.requests.size()) instruction.requests.push_back({access, {}});
  instruction.requests[visit].addresses[lane] = uintptr_t(access.address);
  if (access.writes && !access.shared) working_blocks.insert(position.block.x);
}

void settle_warp() {
  for (const auto& [key, instruction] : instructions) {
    std::for_each(instruction.requests.begin(), instruction.requests.end(), count);
  }
  instructions.clear();
}

std::string take_traffic() {
  if (!counts_traffic) return {};
  const auto word = [](std::string name, size_t value) { return " " + name + "=" + std::to_string(value); };
  const std::string words = word("working", working_blocks.size()) + word("conflicts", counts.conflicts) +
                            word("loop_conflicts", counts.loop_conflicts) +
                            word("matrix_conflicts", counts.matrix_conflicts) + word("sectors", counts.sectors) +
                            word("ideal_sectors", counts.ideal_sectors);
  counts = {};
  working_blocks.clear();
  return words;
}

}  // namespace standin

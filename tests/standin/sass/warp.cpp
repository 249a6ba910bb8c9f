// Branches, barriers, and the instructions in which lanes work together.

#include <cmath>

#include "decode.h"

namespace standin::sass {
namespace {

// The halves of a register, in the order of lanes.
INLINE void unpack(const Word& pairs, bool bf16, float* values) {
  for (int at = 0; at < 8; ++at) {
    const __m128i halves = _mm_load_si128((const __m128i*)&pairs[4 * at]);
    const __m256i shifted = _mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
    _mm256_store_ps(values + 8 * at, bf16 ? _mm256_castsi256_ps(shifted) : _mm256_cvtph_ps(halves));
  }
}

// mma.m16n8k16 and m16n8k8, with the fragments of the PTX ISA. Each register of A or B is an 8x8 block whose rows, or
// for B columns, lie in lanes 4r to 4r + 3. A's blocks go down first. With ATCA_STANDIN_ROUGH, sums round toward zero.
Action multiply_matrices(Statement& statement) {
  const int depth = statement.one_of({"1688", "16816"}) + 1;
  if (!depth || !statement.has("F32")) throw Fault("unknown shape or type");
  const bool bf16 = statement.has("BF16");
  const bool rough = setting("ATCA_STANDIN_ROUGH", 0);
  const int d = statement.target();
  const Value a = statement.value();
  const Value b = statement.value();
  const Value c = statement.value();
  const Action multiply = [=](Warp& warp) {
    if (warp.mask != kAllLanes) throw Fault("only part of the warp is here");
    alignas(32) float left[4][8][8];
    alignas(32) float columns[2][8][8];
    alignas(32) float right[16][8];
    alignas(32) float sums[16][8];
    for (int i = 0; i < 2 * depth; ++i) unpack((&warp[a])[i], bf16, left[i][0]);
    for (int i = 0; i < depth; ++i) unpack((&warp[b])[i], bf16, columns[i][0]);
    for (int i = 0; i < depth; ++i) {
      for (int k = 0; k < 8; ++k) {
        for (int n = 0; n < 8; ++n) right[8 * i + k][n] = columns[i][n][k];
      }
    }
    for (int half = 0; half < 2; ++half) {
      const Word* before = &warp[c] + 2 * half;
      float* flat = sums[8 * half];
      FOR_LANES {
        flat[2 * lane] = std::bit_cast<float>(before[0][lane]);
        flat[2 * lane + 1] = std::bit_cast<float>(before[1][lane]);
      }
      __m256 rows[8];
      for (int m = 0; m < 8; ++m) rows[m] = _mm256_load_ps(flat + 8 * m);
      for (int k = 0; k < 8 * depth; ++k) {
        const __m256 row = _mm256_load_ps(right[k]);
        for (int m = 0; m < 8; ++m)
          rows[m] = _mm256_fmadd_ps(_mm256_set1_ps(left[k / 8 * 2 + half][m][k % 8]), row, rows[m]);
      }
      for (int m = 0; m < 8; ++m) _mm256_store_ps(flat + 8 * m, rows[m]);
    }
    for (int i = 0; i < 4; ++i) {
      const float* flat = sums[i / 2 * 8] + i % 2;
      put(warp, d + i, EACH(flat[2 * lane] == flat[2 * lane] ? std::bit_cast<uint32_t>(flat[2 * lane]) : 0x7fffffff));
    }
  };
  if (!rough) return multiply;
  return [=](Warp& warp) {
    _MM_SET_ROUNDING_MODE(_MM_ROUND_TOWARD_ZERO);
    multiply(warp);
    _MM_SET_ROUNDING_MODE(_MM_ROUND_NEAREST);
  };
}

Action transpose_matrix(Statement& statement) {
  const int d = statement.target();
  return [=, a = statement.value()](Warp& warp) {
    const auto element = [&](int row, int column) {
      return warp[a][4 * row + column / 2] >> 16 * (column % 2) & 0xffff;
    };
    put(warp, d, EACH(element(lane % 4 * 2, lane / 4) | element(lane % 4 * 2 + 1, lane / 4) << 16));
  };
}

// A lane that is not here gives poison.
Action shuffle(Statement& statement) {
  enum { kIndex, kUp, kDown, kButterfly };
  const int mode = statement.one_of({"IDX", "UP", "DOWN", "BFLY"});
  const int p = statement.flag_target();
  const int d = statement.target();
  const Value a = statement.value();
  const Value b = statement.value();
  const Value c = statement.value();
  return [=](Warp& warp) {
    Word result;
    uint32_t in_range = 0;
    FOR_LANES {
      const int other = warp[b][lane] & 31;
      const int segment = warp[c][lane] >> 8 & 31;
      const int first = lane & segment;
      const int limit = first | (warp[c][lane] & 31 & ~segment);
      const int sources[] = {first | (other & ~segment), lane - other, lane + other, lane ^ other};
      const bool valid = mode == kUp ? sources[mode] >= limit : sources[mode] <= limit;
      const int source = valid ? sources[mode] : lane;
      result[lane] = warp.mask >> source & 1 ? warp[a][source] : kPoison;
      in_range |= uint32_t(valid) << lane;
    }
    put(warp, d, result);
    put_flag(warp, p, in_range);
  };
}

Action vote(Statement& statement) {
  const int mode = statement.one_of({"ANY", "ALL"});
  const int d = statement.flag_is_next() ? kSink : statement.target();
  const int p = statement.flag_target();
  return [=, votes = statement.flag()](Warp& warp) {
    const uint32_t ayes = warp[votes] & warp.mask;
    put(warp, d, EACH(ayes));
    put_flag(warp, p, (mode ? ayes == warp.mask : ayes != 0) ? kAllLanes : 0);
  };
}

Action special_register(Statement& statement) {
  const bool pair = statement.opcode == "CS2R" && !statement.has("32");
  const int d = statement.target();
  const std::string name = statement.take();
  const int axis = name.back() - 'X';
  if (name == "SRZ" || name == "SR_CgaCtaId")
    return [=](Warp& warp) { pair ? put(warp, d, Lanes<uint64_t>()) : put(warp, d, Word()); };
  if (name == "SR_SWINHI") return [=](Warp& warp) { put(warp, d, EACH(uint32_t(kSharedWindow >> 32))); };
  if (name == "SR_LANEID") return [=](Warp& warp) { put(warp, d, EACH(lane)); };
  if (name == "SR_LTMASK") return [=](Warp& warp) { put(warp, d, EACH((1u << lane) - 1)); };
  if (name.starts_with("SR_CTAID.")) return [=](Warp& warp) { put(warp, d, EACH(warp.block->index[axis])); };
  if (!name.starts_with("SR_TID.")) throw Fault("unknown special register");
  return [=](Warp& warp) {
    const auto& shape = warp.block->launch->block;
    const uint32_t stride = axis == 0 ? 1 : axis == 1 ? shape[0] : shape[0] * shape[1];
    put(warp, d, EACH((32 * warp.index + lane) / stride % shape[axis]));
  };
}

uint32_t lanes_in(const Warp& warp, const Value& members) {
  return warp[members][std::countr_zero(warp.mask)] ^ (members.inverted ? kAllLanes : 0);
}

// Lanes that leave others behind wait for their turn.
void jump(Warp& warp, uint32_t lanes, int target) {
  if (lanes == warp.active) {
    warp.next = target;
  } else {
    warp.suspend(lanes, target);
  }
}

// BRA.DIV is taken if some of the lanes in its mask are elsewhere, and BRA.CONV if none is.
Action branch(Statement& statement) {
  statement.ignore({"REL", "NOINC", "U"});
  const int on_divergence = statement.one_of({"CONV", "DIV"});
  const Flag condition = statement.flag();
  const Value members = statement.operands.size() > 1 ? statement.value() : Value{.inverted = true};
  return [=, target = int(statement.number() / 16)](Warp& warp) {
    const bool diverged = lanes_in(warp, members) & warp.alive & ~warp.active;
    const uint32_t taken = on_divergence >= 0 && diverged != on_divergence ? 0 : warp.mask & warp[condition];
    jump(warp, taken, target);
  };
}

// RET and BRX add a register to an offset from the next instruction, which the listing shows as an address for RET.
Action indirect_branch(Statement& statement) {
  statement.ignore({"REL", "NODEC"});
  const Flag condition = statement.flag();
  const Value base = statement.value();
  return [=, offset = statement.number() + (statement.opcode == "RET" ? 0 : 16 * (statement.index + 1))](Warp& warp) {
    const Word& x = warp[base];
    for (uint32_t left = warp.mask & warp[condition]; left;) {
      const uint32_t own = x[std::countr_zero(left)];
      const uint32_t lanes = left & WHERE(x[lane] == own);
      const uint32_t target = uint32_t(own + offset) / 16;
      if (target >= warp.block->launch->kernel->code.size()) throw Fault("the target is outside the kernel");
      jump(warp, lanes, target);
      left &= ~lanes;
    }
  };
}

Action block_barrier(Statement& statement) {
  statement.ignore({"DEFER_BLOCKING"});
  const bool reduces = statement.has("RED") && statement.has("OR");
  if ((!reduces && !statement.has("SYNC")) || statement.number() != 0)
    throw Fault("only __syncthreads and __syncthreads_or are known");
  return [votes = statement.flag(false)](Warp& warp) {
    warp.block->votes |= (warp[votes] & warp.mask) != 0;
    warp.suspend(warp.mask, warp.next, Path::kBlock);
  };
}

Action warp_barrier(Statement& statement) {
  const Value members = statement.has("ALL") ? Value{.inverted = true} : statement.value();
  if (statement.has("COLLECTIVE")) statement.take();
  return [=](Warp& warp) {
    if (warp.mask != warp.alive) warp.suspend(warp.mask, warp.next, Path::kWarp, lanes_in(warp, members));
  };
}

Action convergence_barrier(Statement& statement) {
  const Flag condition = statement.flag();
  const int barrier = std::stoi(statement.take().substr(1));
  if (statement.opcode == "BREAK")
    return [=](Warp& warp) { warp.convergence[barrier] &= ~(warp.mask & warp[condition]); };
  if (statement.opcode == "BSSY") {
    statement.take();  // where the lanes will meet
    return [=](Warp& warp) { warp.convergence[barrier] = warp.mask; };
  }
  return [=](Warp& warp) {
    if (warp.mask != warp.alive) warp.suspend(warp.mask, warp.next, Path::kConvergence, barrier);
  };
}

}  // namespace

Action decode_warp(Statement& statement) {
  const std::string& op = statement.opcode;
  if (op == "HMMA") return multiply_matrices(statement);
  if (op == "SHFL") return shuffle(statement);
  if (op == "VOTE" || op == "VOTEU") return vote(statement);
  if (op == "S2R" || op == "S2UR" || op == "CS2R") return special_register(statement);
  if (op == "BRA" || op == "CALL") return branch(statement);
  if (op == "RET" || op == "BRX" || op == "BRXU") return indirect_branch(statement);
  if (op == "BAR") return block_barrier(statement);
  if (op == "BSSY" || op == "BSYNC" || op == "BREAK") return convergence_barrier(statement);
  if (op == "WARPSYNC") return warp_barrier(statement);
  if (op == "MOVM" && statement.has("16") && statement.has("MT88")) return transpose_matrix(statement);
  if (op == "BPT" && statement.has("TRAP")) {
    statement.take();
    return [](Warp&) { throw Fault("the kernel traps"); };
  }
  if (op == "EXIT") {
    return [condition = statement.flag()](Warp& warp) {
      warp.alive &= ~(warp.mask & warp[condition]);
      warp.active &= warp.alive;
    };
  }
  if (op == "B2R" && statement.has("RESULT") && statement.target() == kSink) {
    return [p = statement.flag_target()](Warp& warp) { put_flag(warp, p, warp.block->result ? kAllLanes : 0); };
  }
  if (op == "R2UR") {
    const int d = statement.target();
    return [=, a = statement.value()](Warp& warp) { put(warp, d, EACH(warp[a][std::countr_zero(warp.mask)])); };
  }
  if (op == "REDUX" && statement.has("SUM")) {
    statement.ignore({"S32"});
    const int d = statement.target();
    return [=, a = statement.value()](Warp& warp) {
      uint32_t sum = 0;
      FOR_LANES_IN(warp.mask) sum += warp[a][lane];
      put(warp, d, EACH(sum));
    };
  }
  if (op == "NOP" || op == "YIELD" || op == "MEMBAR" || op.ends_with("ERRBAR") || op == "CCTL" ||
      op == "ENDCOLLECTIVE") {
    statement.modifiers.clear();
    statement.operands.clear();
    return [](Warp&) {};
  }
  return {};
}

}  // namespace standin::sass

// A checksum at memory speed. Each step is a bijection of a lane's state, so a change to one
// word always shows, and the order of words matters.
#include "kernels.h"
#include "loops.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

typedef std::uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef std::uint64_t Pairs __attribute__((vector_size(4 * kLanes)));

TORCHPLAN_INLINE Words absorb(Words state, Words words) {
  const Words mixed = (state ^ words) * 0x9E3779B1u;
  return mixed ^ mixed >> 15;
}

TORCHPLAN_INLINE std::uint64_t absorb(std::uint64_t state, std::uint64_t pair) {
  const std::uint64_t mixed = (state ^ pair) * 0x9E3779B97F4A7C15u;
  return mixed ^ mixed >> 29;
}

}  // namespace

std::uint64_t checksum(const void* data, Index bytes) {
  constexpr int kChains = 8;  // independent, to hide the multiplier's latency
  constexpr Index kStep = kChains * kLanes;
  const float* next = static_cast<const float*>(data);
  Index words = bytes / 4;
  Words state = {};
  if (words >= 2 * kStep) {
    Words chains[kChains] = {};
    for (; words >= kStep; words -= kStep, next += kStep) {
      TORCHPLAN_UNROLL
      for (int c = 0; c < kChains; ++c) {
        chains[c] = absorb(chains[c], (Words)load(next + c * kLanes));
      }
    }
    for (Words chain : chains) state = absorb(state, chain);
  }
  for_each_vector(words, [&](Index at, Index count) __attribute__((always_inline)) {
    state = absorb(state, (Words)load_up_to(next + at, count));
  });

  std::uint64_t sum = 0;
  for (Index at = bytes / 4 * 4; at < bytes; ++at) {
    sum = absorb(sum, static_cast<const unsigned char*>(data)[at]);
  }
  for (int pair = 0; pair < kLanes / 2; ++pair) sum = absorb(sum, ((Pairs)state)[pair]);
  return sum;
}

}  // namespace torchplan::TORCHPLAN_ISA

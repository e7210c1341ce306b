// Dropout's masks from the Mersenne twister, with the bits of a draw of one double for each flag.
// See Matsumoto and Nishimura, 1998.
#include "../training.h"
#include "kernels.h"
#include "loops.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

using Word = std::uint32_t;

constexpr Index kWords = Twister::kWords, kShift = 397;

TORCHPLAN_INLINE Word twisted(Word own, Word next, Word far) {
  const Word both = (own & 0x80000000) | (next & 0x7fffffff);
  return far ^ both >> 1 ^ (-(next & 1) & 0x9908b0df);
}

void twist(Word* state) {
  for (Index at = 0; at < kWords - kShift; ++at)
    state[at] = twisted(state[at], state[at + 1], state[at + kShift]);
  for (Index at = kWords - kShift; at < kWords - 1; ++at)
    state[at] = twisted(state[at], state[at + 1], state[at + kShift - kWords]);
  state[kWords - 1] = twisted(state[kWords - 1], state[0], state[kShift - 1]);
}

TORCHPLAN_INLINE Word tempered(Word y) {
  y ^= y >> 11, y ^= y << 7 & 0x9d2c5680, y ^= y << 15 & 0xefc60000;
  return y ^ y >> 18;
}

}  // namespace

// A double has the low 21 bits of one word, and then all of the next.
void draw_flags(Twister& twister, double chance, bool* __restrict flags, Index count) {
  const std::uint64_t limit = __builtin_ceil(chance * 0x1p53);
  const Word high = limit >> 32, low = limit;
  const auto is_drawn = [=](Word first, Word second) __attribute__((always_inline)) {
    const Word leading = tempered(first) & 0x1fffff;
    return (leading < high) | ((leading == high) & (tempered(second) < low));
  };
  const auto draw = [&] {
    if (twister.used == kWords) twist(twister.state), twister.used = 0;
    return twister.state[twister.used++];
  };
  while (count > 0) {
    const Word first = draw(), second = draw();
    *flags++ = is_drawn(first, second), --count;
    const Index run = min(count, (kWords - twister.used) / 2);
    const Word* __restrict words = twister.state + twister.used;
    for (Index at = 0; at < run; ++at) flags[at] = is_drawn(words[2 * at], words[2 * at + 1]);
    flags += run, count -= run, twister.used += 2 * run;
  }
}

}  // namespace torchplan::TORCHPLAN_ISA

#include "partials.h"

#include "transpose.h"

namespace torchplan::TORCHPLAN_ISA {

Partials::Partials(Index outs, Index taps, Index ins, Index tap_stride, Index blocks, Index tasks)
    : outs(outs),
      taps(taps),
      ins(ins),
      tap_stride(tap_stride),
      row_stride(stagger(taps * tap_stride)),
      splits(1) {
  constexpr Index kEnoughTasks = 128, kFewestBlocks = 3, kMostFloats = 1 << 20;
  while (splits * tasks < kEnoughTasks && 2 * splits * kFewestBlocks <= blocks &&
         2 * floats() <= kMostFloats) {
    splits *= 2;
  }
}

void Partials::reduce(float* sums, float* gradient, bool channels_last, Threads threads) const {
  constexpr Index kTaskFloats = 16 << 10;
  const Index tasks = min(min(ceil_div(floats(), kTaskFloats), 4 * threads.count), outs);
  for_each_task(threads, tasks, [&](Index task, Index) {
    const Range mine = part({0, outs}, task, tasks);
    for (Index out = mine.begin; out < mine.end; ++out) {
      float* row = sums + out * row_stride;
      for (Index at = 0; at < taps * tap_stride && splits > 1; at += kLanes) {
        Vec sum = load(row + at);
        for (Index split = 1; split < splits; ++split)
          sum += load(row + split * split_floats() + at);
        store(row + at, sum);
      }
      write(row, tap_stride, out, {0, ins}, gradient, channels_last);
    }
  });
}

void Partials::write(const float* sums, Index stride, Index out, Range some, float* gradient,
                     bool channels_last) const {
  float* to = gradient + out * taps * ins;
  if (taps > 1 && !channels_last)
    return transpose_block(sums, stride, to + some.begin * taps, taps, taps, some.size());
  for (Index tap = 0; tap < taps; ++tap)
    __builtin_memcpy(to + tap * ins + some.begin, sums + tap * stride, some.size() * sizeof(float));
}

}  // namespace torchplan::TORCHPLAN_ISA

// A filter gradient is a sum over all pixels. They are cut into splits by the shape alone, each
// with its own sums, and those are added in order: so the bits do not depend on the threads.
//
//   partial sums   [split][out channel][tap][in channel]
#pragma once

#include "loops.h"

namespace torchplan::TORCHPLAN_ISA {

struct Partials {
  Index outs, taps, ins, tap_stride, row_stride, splits;

  // `blocks` is the number of steps that the whole sum takes, and `tasks` the number of parts into
  // which each split's work falls by itself.
  Partials(Index outs, Index taps, Index ins, Index tap_stride, Index blocks, Index tasks);

  Index split_floats() const { return outs * row_stride; }
  Index floats() const { return splits * split_floats(); }

  void reduce(float* sums, float* gradient, bool channels_last, Threads) const;
  // Puts the finished sums [tap][some in channels] of one out channel into the gradient.
  void write(const float* sums, Index stride, Index out, Range some, float* gradient,
             bool channels_last) const;
};

}  // namespace torchplan::TORCHPLAN_ISA

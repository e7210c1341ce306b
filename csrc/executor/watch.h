// Watch: notices a change to the values of a weight, which its packed form then no longer has.
#pragma once

#include <vector>

#include "../core.h"

namespace torchplan {

// A weight of floating-point numbers that have `width` bytes. Its first axis has `groups` runs of
// filters, and its second the input channels.
struct WeightView {
  const void* data;
  Index width;
  std::vector<Index> sizes, strides;
  Index groups;
};

// Whether a weight is so large that only a sample is watched, unless the user asks for all.
bool is_sampled(Index bytes, Index axes);

// The offsets of that sample: an element of every filter and of every input channel, and the
// extremes. They are not zero where that can be, so that zeroing shows.
std::vector<Index> sampled_elements(const WeightView&);

// On `count` elements of `width` bytes: those at `offsets`, or the first if that is null. The
// caller keeps both arrays alive.
class Watch {
 public:
  Watch() = default;
  Watch(const KernelSet&, const void* data, Index width, const Index* offsets, Index count);

  // Watches what another does too.
  void add(const Watch&);

  bool empty() const { return pieces_.empty(); }
  bool unchanged(Threads) const;

 private:
  // Small enough to be shared out between threads.
  struct Piece {
    const KernelSet* kernels;
    const char* data;
    const Index* offsets;
    Index width, count;
    std::uint64_t expected;

    std::uint64_t checksum() const;
    void prefetch() const;
  };

  std::vector<Piece> pieces_;
  Index lines_ = 0;  // of the cache, that a check reads at most
};

}  // namespace torchplan

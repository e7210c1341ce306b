// Watch: notices a change to the values of a weight, which its packed form then no longer has.
#pragma once

#include <vector>

#include "../core.h"

namespace torchplan {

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

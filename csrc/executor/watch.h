// Watch: notices a change to the values of a weight, which its packed form then no longer has.
#pragma once

#include <vector>

#include "../core.h"

namespace torchplan {

// On `count` elements of `width` bytes: those at `offsets`, or the first if that is null. The
// caller keeps both arrays alive.
class Watch {
 public:
  Watch(const KernelSet& kernels, const void* data, Index width, const Index* offsets, Index count)
      : kernels_(&kernels),
        data_(data),
        width_(width),
        offsets_(offsets),
        count_(count),
        expected_(checksum()) {}

  bool unchanged() const { return checksum() == expected_; }

  void prefetch() const {
    __builtin_prefetch(offsets_ ? static_cast<const void*>(offsets_) : data_);
  }

  // The cache lines that a check reads, at most.
  Index lines() const { return offsets_ ? count_ : count_ * width_ / 64 + 1; }

 private:
  std::uint64_t checksum() const {
    return offsets_ ? checksum_at(data_, width_, offsets_, count_)
                    : kernels_->checksum(data_, count_ * width_);
  }

  const KernelSet* kernels_;
  const void* data_;
  Index width_;
  const Index* offsets_;
  Index count_;
  std::uint64_t expected_;
};

bool all_unchanged(const std::vector<Watch>&, Threads);

}  // namespace torchplan

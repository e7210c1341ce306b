// Packed weights, kept for as long as the weights live and stay the same.
#pragma once

#include <ATen/ATen.h>

#include <mutex>
#include <vector>

#include "candidates.h"

namespace torchplan {

// For one kernel. A change shows in a weight's address, in its version, or in its values: all of
// them if they are few, pruned or have no version, or else a witness in every filter and every
// input channel.
class PackedWeights {
 public:
  // What the kernel's `run` takes in place of the weight.
  at::Tensor get(const Kernel&, const at::Tensor& weight, bool in_full = false);
  void clear();

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> owner;
    const void* data;
    std::int64_t version;
    Sizes strides, witnesses;
    std::uint64_t checksum;
    at::Tensor packed;
  };

  std::mutex mutex_;
  std::vector<Entry> entries_;
};

}  // namespace torchplan

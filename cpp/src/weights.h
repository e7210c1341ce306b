// Packed weights, kept for as long as the weights live and stay the same.
#pragma once

#include <mutex>
#include <vector>

#include "executor/watch.h"
#include "kernel.h"

namespace torchplan {

// A change shows in a weight's address, in its version, or in the values that csrc's Watch reads.
class PackedWeights {
 public:
  explicit PackedWeights(bool reads_all = false) : reads_all_(reads_all) {}

  // What the kernel's `run` takes in place of the weight.
  at::Tensor get(const Kernel&, const at::Tensor& weight, std::int64_t groups);
  void clear();

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> owner;
    std::string packing;
    const void* data;
    std::int64_t version;
    Sizes strides, sampled_elements;
    Watch watch;
    at::Tensor packed;
  };

  const bool reads_all_;
  std::mutex mutex_;
  std::vector<Entry> entries_;
};

}  // namespace torchplan

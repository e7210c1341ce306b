// A bundle: the programs of one segment and their weights, as a package holds them.
//
//   [words][a zero byte, and more up to a multiple of 64][floats]
//
// The words are `torchplan-programs`, the format's number, a list of constants (the first float and
// the count of each), and a list of sections. A section has formulas, whether to flush denormal
// numbers, the layouts of the inputs and of the outputs, and a program. The formulas give the sizes
// for all that, and last how far a call is from the one that the program was made for. The nearest
// runs. Filters are stored plainly, and packed for this processor when a program first needs them.
//
// Threads may share a bundle. What is malformed throws std::invalid_argument.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "program.h"

namespace torchplan {

enum class Element { kFloat, kBool, kIndex };

// Of a dense tensor.
struct TensorLayout {
  Element element;
  std::vector<Index> sizes, strides;
};

// A program that has been checked, for one call's sizes.
struct BundleCall {
  std::vector<TensorLayout> inputs, outputs;
  Program program;
  std::vector<float*> constants;
  bool flushes;

  Index scratch_floats(int threads) const;
  // On the inputs and then the outputs.
  void run(float* const* arguments, float* scratch, Threads) const;
};

class Bundle {
 public:
  // The bytes must outlive it, and it must outlive its calls.
  Bundle(const void* bytes, Index count, const KernelSet&);
  Bundle(const Bundle&) = delete;

  // Null if no program takes these sizes. It throws std::runtime_error if a kernel fails its test.
  std::shared_ptr<const BundleCall> call_for(const std::vector<Index>& sizes, Threads);

 private:
  struct Free {
    void operator()(float*) const;
  };
  using Packed = std::unique_ptr<float[], Free>;

  std::shared_ptr<const BundleCall> prepare(Reader, Threads);
  float* packed_for(const op::Conv&, Index constant, Threads);

  const KernelSet& kernels_;
  const Words words_;
  std::vector<Block> constants_;
  std::vector<Reader> programs_;

  std::mutex mutex_;  // for all that follows
  std::map<std::vector<Index>, std::shared_ptr<const BundleCall>> calls_;
  std::map<std::vector<Index>, Packed> packed_;
  bool verified_attention_ = false;
};

}  // namespace torchplan

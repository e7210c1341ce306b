// The native core on tensors. Callers have checked that these are float32 and on the CPU.
#pragma once

#include <ATen/ATen.h>

#include <optional>
#include <string>

#include "executor/catalog.h"
#include "problem.h"

namespace torchplan {

// The best that this processor runs, or the one that TORCHPLAN_ISA names.
const KernelSet& kernels();

// The tensor with exactly a dense layout's strides: itself, its memory, or else a copy. Any dtype.
at::Tensor relayout(const at::Tensor&, bool channels_last);

// torch's threads, and the calling one's workspace, which is good until it asks again.
Threads team();
float* scratch(std::int64_t floats);

// From what a 2-D convolution, a linear layer or a pooling reads to what it writes.
ConvShape shape_of(const Problem&);

at::Tensor pool(const Problem&, const at::Tensor& input);

// A kernel on a 2-D convolution or a linear layer. Without a schedule, it fits one to this machine.
class NativeConv {
 public:
  NativeConv(const Recipe&, const Problem&, std::optional<Schedule>);

  std::string packing() const;
  std::int64_t packed_bytes() const;
  std::int64_t workspace_bytes() const;
  at::Tensor pack(const at::Tensor& weight) const;
  at::Tensor run(const at::Tensor& input, const at::Tensor& packed, const at::Tensor& bias,
                 bool channels_last) const;
  // Adds to a result. Both are dense with their channels innermost.
  void accumulate(const at::Tensor& input, const at::Tensor& packed,
                  const at::Tensor& result) const;

 private:
  void execute(ConvOperands) const;

  Recipe recipe_;
  const ConvKernel* kernel_;
  Schedule schedule_;
  Sizes output_;
  bool linear_;
};

}  // namespace torchplan

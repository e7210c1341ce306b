// The native core on tensors. Callers have checked that these are float32 and on the CPU.
#pragma once

#include <ATen/ATen.h>

#include <string>
#include <variant>
#include <vector>

#include "core.h"
#include "problem.h"

namespace torchplan {

// The best that this processor runs, or the one that TORCHPLAN_ISA names.
const KernelSet& kernels();

// The tensor with exactly a dense layout's strides: itself, its memory, or else a copy. Any dtype.
at::Tensor relayout(const at::Tensor&, bool channels_last);

// An uninitialised channels_last image, in memory that is used again so as to take no page fault.
at::Tensor take_image(at::IntArrayRef sizes);

// Fills `result` with dense images side by side, after a step with its residual. Both may be null.
void gather(at::TensorList parts, std::int64_t channel_axis, const Pointwise* step,
            const float* residual, const at::Tensor& result);

at::Tensor pool(const Problem&, const at::Tensor& input);

// A schedule, or the kind that the kernel is to fit to this machine.
using Scheduling = std::variant<Schedule, Blocking>;

// One of a family's kernels, such as "winograd4" or "direct", on a 2-D convolution or a linear
// layer.
class NativeConv {
 public:
  NativeConv(const std::string& family, const Problem&, Scheduling);

  bool gathers() const { return gathers_; }
  std::int64_t workspace_bytes() const;
  at::Tensor pack(const at::Tensor& weight) const;
  at::Tensor run(const at::Tensor& input, const at::Tensor& packed, const at::Tensor& bias,
                 bool channels_last) const;
  // The parts, the residual and the result are dense with their channels innermost.
  void launch(at::TensorList parts, const Pointwise* before, const at::Tensor& packed,
              const Pointwise& after, const float* residual, const at::Tensor& result) const;

 private:
  void execute(ConvOperands) const;

  const ConvKernel* kernel_;
  ConvShape shape_;
  Schedule schedule_;
  Sizes output_;
  bool linear_, exchanged_, reversed_, reads_nchw_, writes_nchw_, gathers_;
};

}  // namespace torchplan

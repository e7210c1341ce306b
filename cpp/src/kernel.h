// Kernel, and what those who make one share.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <string>

#include "native.h"
#include "problem.h"

namespace torchplan {

using Operand = const at::Tensor&;

// A candidate made ready for one problem. If there is a `pack`, `run` gets its result in place of
// the weight. The result may have any strides.
struct Kernel {
  std::function<at::Tensor(Operand input, Operand weight, Operand bias)> run;
  std::function<at::Tensor(Operand weight)> pack = nullptr;
  std::shared_ptr<const NativeConv> fused = nullptr;  // can do the calls around it in one pass
  std::int64_t workspace = 0;
  bool deterministic = true;
};

// What a package says of a candidate on the native core, in place of what its name implies.
struct NativeRecipe {
  std::string kernel;  // its name in csrc/python/kernels.cpp
  Scheduling schedule;
};

// A refusal, unless the condition holds.
inline void needs(bool holds, const char* what) {
  if (!holds) throw Error(std::string("it needs ") + what);
}

inline void needs_native(const Problem& problem) {
  needs(problem.device.is_cpu() && problem.dtype == at::kFloat, "float32 on the CPU");
}

inline bool all_are(const Sizes& sizes, std::int64_t value) {
  return std::ranges::all_of(sizes, [&](std::int64_t each) { return each == value; });
}

}  // namespace torchplan

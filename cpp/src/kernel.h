// Kernel, and what those who make one share.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <string>

#include "native.h"
#include "problem.h"

namespace torchplan {

using Given = const at::Tensor&;

class PackedWeights;

// A candidate made ready for one problem. If there is a `pack`, `run` gets its result in place of
// the weight. The result may have any strides.
struct Kernel {
  std::function<at::Tensor(Given input, Given weight, Given bias)> run;
  std::function<at::Tensor(Given weight)> pack = nullptr;
  std::int64_t workspace = 0, packed_bytes = 0;
  bool deterministic = true;
  std::string packing = "";  // equal for kernels that read the same packed form, at any sizes
  double tolerance = 0;      // if its arithmetic is narrower than the problem's
};

// The same for any problem, on its operands in order.
struct Solver {
  std::function<Tensors(const Tensors&, PackedWeights&)> run;
  std::int64_t workspace = 0, packed_bytes = 0;
  bool deterministic = true;
  double tolerance = 0;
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

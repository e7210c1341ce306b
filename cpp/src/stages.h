// The calls around a layer that the `chain` of a package from release 0.1 has taken in. They are
// made one by one, as in torchplan.compiling.chains.
#pragma once

#include "problem.h"

namespace torchplan {

std::size_t vectors_in(const Json& stage);

// Norms with these vectors, an addition if the residual is defined, and an activation.
at::Tensor through(const Json& stage, at::Tensor, at::TensorList vectors,
                   const at::Tensor& residual, std::int64_t channel_axis);

}  // namespace torchplan

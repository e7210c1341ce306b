// Gives a planned convolution libtorch's own gradients.
#pragma once

#include "kernel.h"

namespace torchplan {

// `forward` runs without gradients. With a `pin` on them, the backward pass throws.
at::Tensor with_stock_gradients(const std::function<at::Tensor()>& forward, const Tensors& operands,
                                const ConvOptions&, const std::string& pin);

}  // namespace torchplan

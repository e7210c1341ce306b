// Quick tests of kernels against their definitions, for a processor that a package has not met.
// They throw std::runtime_error.
#pragma once

#include "../core.h"

namespace torchplan {

// On one image of made-up values, at a sample of the outputs.
void verify_convolution(const ConvKernel&, ConvShape, Schedule, Filters, const float* packed,
                        Threads);

void verify_attention(const KernelSet&, Threads);

}  // namespace torchplan

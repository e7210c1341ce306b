#include "kernels.h"

namespace torchplan::TORCHPLAN_ISA {

const AttentionKernel kAttention = {};

}  // namespace torchplan::TORCHPLAN_ISA

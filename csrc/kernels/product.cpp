#include "kernels.h"

namespace torchplan::TORCHPLAN_ISA {

const ConvKernel kProduct = {};

void products(const ConvStage*, Index, bool, float*, Threads) {}

}  // namespace torchplan::TORCHPLAN_ISA

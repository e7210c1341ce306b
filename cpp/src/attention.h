// The candidates for scaled dot-product attention.
#pragma once

#include "kernel.h"

namespace torchplan {

Solver attention_solver(const std::string& name, const Problem&);

}  // namespace torchplan

// The candidates for LSTM, GRU and plain recurrent layers.
#pragma once

#include "kernel.h"

namespace torchplan {

Solver recurrent_solver(const std::string& name, const Problem&);

}  // namespace torchplan

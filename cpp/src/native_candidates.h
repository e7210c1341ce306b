// The convolutions and linear layers that run on the native core.
#pragma once

#include <optional>
#include <string>

#include "kernel.h"

namespace torchplan {

// Nothing if the name is of no such candidate. Convolutions are 2-D or 3-D.
std::optional<Kernel> native_candidate(const std::string& name, const Problem&, bool channels_last,
                                       std::optional<Schedule>);

}  // namespace torchplan

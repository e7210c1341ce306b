// The candidates that C++ has, under the names that plans use.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernel.h"

namespace torchplan {

inline constexpr char kStock[] = "torch";
inline constexpr std::string_view kUpcast = "upcast.";

// Throws Error, with the reason alone, if the candidate cannot run the problem.
Solver solver_for(const std::string& name, const Problem&, bool channels_last,
                  std::optional<Schedule> timed = std::nullopt);

// Those that are worth trying, stock first.
std::vector<std::string> candidates_for(const Problem&);

}  // namespace torchplan

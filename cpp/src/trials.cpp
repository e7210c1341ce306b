#include "trials.h"

#include <ATen/DeviceAccelerator.h>

#include <chrono>

#include "candidates.h"
#include "cudnn.h"

namespace torchplan {
namespace {

constexpr int kRounds = 7;
constexpr double kHopeless = 2.0;  // times the leader's, after the second round
constexpr double kNoise = 0.03;    // a gain below this keeps stock
constexpr std::int64_t kCheckedQueries = 128;

// The largest difference, as a share of the largest expected value. Infinite if they are unlike.
double relative_error(const at::Tensor& actual, const at::Tensor& expected) {
  if (actual.sizes() != expected.sizes()) return INFINITY;
  const at::Tensor finite = expected.isfinite();
  const auto largest = [&](Given it) { return it.where(finite, 0).abs().max().item<double>(); };
  const double difference = largest(actual.to(at::kDouble) - expected);
  const double error = difference == 0 ? 0 : difference / largest(expected);
  return std::isfinite(error) ? error : INFINITY;
}

double default_tolerance(const Problem& problem) {
  if (problem.dtype == at::kDouble) return 1e-10;
  if (problem.dtype == at::kBFloat16) return 2e-2;
  const bool tf32 = problem.device.is_cuda() && cudnn::allows_tf32();
  return problem.dtype == at::kFloat && !tf32 ? 1e-4 : 3e-3;
}

}  // namespace

Trials::Trials(const Problem& problem, const Constraints& constraints, const Tensors& operands,
               bool channels_last)
    : problem_(problem),
      constraints_(constraints),
      operands_(operands),
      channels_last_(channels_last) {
  // A wrong kernel could look right on the caller's values. These use no generator.
  for (int at = 0; at < (problem.is_attention() ? 3 : 1); ++at) {
    const at::Tensor count =
        at::arange(operands[at].numel(), operands[at].options().dtype(at::kDouble));
    operands_[at] =
        at::empty_like(operands[at]).copy_(count.add_(at).square_().sin_().view_as(operands[at]));
  }
}

Entrant Trials::admit(const std::string& name) {
  const Rules& rules = constraints_.rules;
  if (!constraints_.pin.empty() && !belongs(name, constraints_.pin))
    throw Error("the layer is pinned");
  const std::string inner = name.starts_with(kUpcast) ? name.substr(kUpcast.size()) : name;
  for (const std::string& family : rules.exclude.value_or(std::vector<std::string>())) {
    if (belongs(name, family) || belongs(inner, family)) throw Error(family + " is excluded");
    const bool library =
        family == "aten" || family == (problem_.device.is_cuda() ? "cudnn" : "onednn");
    if (inner == kStock && library) throw Error("it may use " + family + ", which is excluded");
  }
  const Entrant entrant{name, solver_for(name, problem_, channels_last_)};
  const Solver& solver = entrant.solver;
  const bool flagged = name != kStock && at::globalContext().deterministicAlgorithms();
  if (!solver.deterministic && (flagged || rules.deterministic.value_or(false))) {
    throw Error("it is not deterministic");
  }
  if (solver.workspace > rules.max_workspace.value_or(solver.workspace)) {
    throw Error(c10::str("it needs ", solver.workspace, " bytes of workspace, over the limit"));
  }
  const std::int64_t bytes = solver.workspace + solver.packed_bytes;
  if (name != kStock && bytes > constraints_.room.value_or(bytes)) {
    throw Error(
        c10::str("it needs ", bytes, " bytes, and the memory limit leaves ", *constraints_.room));
  }
  if (name == kStock && !rules.tolerance) return entrant;
  const double error = error_of(entrant);
  if (error > rules.tolerance.value_or(std::max(default_tolerance(problem_), solver.tolerance))) {
    throw Error(c10::str("it is off by ", error, " of the largest output"));
  }
  return entrant;
}

std::vector<Entrant> Trials::admitted(const std::string& family) {
  std::vector<std::string> names = candidates_for(problem_);
  std::erase_if(names, [&](auto& name) { return !family.empty() && !belongs(name, family); });
  if (names.empty()) names.push_back(family);  // such as a cuDNN engine
  std::vector<Entrant> entrants;
  for (const std::string& name : names) {
    try {
      entrants.push_back(admit(name));
      if (constraints_.room) entrants.back().packed->clear();
    } catch (const c10::Error& failure) {
      reasons_ += c10::str("\n  ", name, ": ", failure.what_without_backtrace());
    } catch (const std::exception& refusal) {
      reasons_ += c10::str("\n  ", name, ": ", refusal.what());
    }
  }
  return entrants;
}

// Rivals take turns, and each is judged by its best time.
Entrant Trials::fastest(std::vector<Entrant> entrants) const {
  const auto leader = [&] { return std::ranges::min(entrants, {}, &Entrant::seconds); };
  for (int round = 0; round < kRounds && entrants.size() > 1; ++round) {
    for (Entrant& each : entrants) each.seconds = std::min(each.seconds, time(each));
    const double limit = round ? kHopeless * leader().seconds : INFINITY;
    std::erase_if(entrants, [&](const Entrant& each) { return each.seconds > limit; });
  }
  const bool stock_will_do =
      entrants[0].name == kStock && leader().seconds > (1 - kNoise) * entrants[0].seconds;
  return stock_will_do ? entrants[0] : leader();
}

// Against float64: for the last image, or for attention's first queries.
double Trials::error_of(const Entrant& entrant) {
  const auto part = [&](Given it) {
    if (problem_.is_attention()) return it.slice(-2, 0, kCheckedQueries);
    return problem_.is_conv() ? it.slice(0, -1) : it;
  };
  if (expected_.empty()) {
    Tensors wide = operands_;
    wide[0] = part(wide[0]);
    if (problem_.masked) wide[3] = part(wide[3]);
    for (at::Tensor& it : wide)
      it = it.defined() && it.is_floating_point() ? it.to(at::kDouble) : it;
    PackedWeights none;
    expected_ = solver_for(kStock, problem_, false).run(wide, none);
  }
  const Tensors results = entrant.solver.run(operands_, *entrant.packed);
  double error = 0;
  for (std::size_t at = 0; at < expected_.size(); ++at)
    error = std::max(error, relative_error(part(results.at(at)), expected_[at]));
  return error;
}

double Trials::time(const Entrant& entrant) const {
  const auto now = [&] {
    if (!problem_.device.is_cpu()) at::accelerator::synchronizeDevice(problem_.device.index());
    return std::chrono::steady_clock::now();
  };
  // Under a memory limit, only one rival's packed weights exist at a time.
  if (constraints_.room) entrant.solver.run(operands_, *entrant.packed);
  const auto start = now();
  entrant.solver.run(operands_, *entrant.packed);
  const double seconds = std::chrono::duration<double>(now() - start).count();
  if (constraints_.room) entrant.packed->clear();
  return seconds;
}

}  // namespace torchplan

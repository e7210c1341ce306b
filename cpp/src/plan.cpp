// Plan: picks a layer's candidate as torchplan does in Python, and runs it.
#include <torchplan/plan.h>

#include <cmath>
#include <mutex>

#include "candidates.h"
#include "cudnn.h"
#include "gradients.h"
#include "trials.h"

namespace torchplan {

struct Decision {
  std::string name, why;
};

// One problem in one layer, settled.
struct CachedCall {
  Decision decision;
  std::string call, gradient_pin;
  Solver solver;
  std::shared_ptr<PackedWeights> packed;

  Tensors run(const Tensors& operands) const {
    const at::NoGradGuard no_grad;
    return solver.run(operands, *packed);
  }
};

struct LayerState {
  std::map<std::string, std::shared_ptr<const CachedCall>> cached_calls;  // by signature
  std::map<std::string, Decision> decisions;         // by the same, with lengths to a factor of two
  std::map<std::string, std::int64_t> packed_bytes;  // by candidate and kind of call
  std::shared_ptr<PackedWeights> packed;
  std::shared_ptr<const CachedCall> last;
};

namespace {

constexpr std::size_t kMostCalls = 256;  // in one layer

Decision choose(Trials& trials, const Constraints& constraints, const std::string& on_miss,
                const std::string& where) {
  const bool pinned = !constraints.pin.empty();
  if (!constraints.choice.empty() && (!pinned || belongs(constraints.choice, constraints.pin))) {
    const auto planned = trials.admitted(constraints.choice);
    if (!planned.empty()) return {planned[0].name, pinned ? "pinned" : "planned"};
    if (!pinned && on_miss != "error") {
      TORCH_WARN("The plan's choice cannot run ", where, ", so another does:", trials.reasons());
    }
  }
  if (!pinned && on_miss == "error") {
    throw Error("The plan has no choice that can run " + where + ", and on_miss is 'error'. " +
                "Tune with an example like this call." + trials.reasons());
  }
  if (!pinned && on_miss == "stock" && !trials.admitted(kStock).empty())
    return {kStock, "not in the plan"};
  const std::vector<Entrant> entrants = trials.admitted(constraints.pin);
  if (entrants.empty()) {
    const std::string cause = pinned ? "The pin '" + constraints.pin + "' cannot run "
                                     : "The rules leave no candidate for ";
    throw Error(cause + where + ":" + trials.reasons());
  }
  return {trials.fastest(entrants).name, pinned ? "pinned" : "tuned"};
}

bool suggests_channels_last(const at::Tensor& tensor) {
  return tensor.suggest_memory_format() != at::MemoryFormat::Contiguous;
}

bool needs_gradients(const Tensors& operands) {
  const auto is_tracked = [](Given it) { return it.defined() && it.requires_grad(); };
  return at::GradMode::is_enabled() && std::ranges::any_of(operands, is_tracked);
}

bool is_a_candidate(const std::string& family) {
  const auto in_family = [&](const std::string& name) { return belongs(name, family); };
  for (const char* op : {"conv2d", "linear", "lstm", "scaled_dot_product_attention"}) {
    if (std::ranges::any_of(candidates_for({op}), in_family)) return true;
  }
  return family == "auto" || cudnn::Engine::parse(family);
}

}  // namespace

struct Plan::State {
  PlanFile file;
  std::mutex mutex;
  std::optional<std::int64_t> memory_limit;
  std::map<std::string, LayerState> layers;
  std::vector<std::string> order;  // in which they first ran

  std::shared_ptr<const CachedCall> cached_call(const std::string& name, const Problem& problem,
                                                const Tensors& operands, bool channels_last,
                                                bool training) {
    const std::lock_guard lock(mutex);
    LayerState& layer = layers[name];
    const std::string circumstances = c10::str(problem.device, channels_last, training);
    const std::string key = c10::str(problem.describe(), circumstances,
                                     problem.scale ? c10::str(std::hexfloat, *problem.scale) : "");
    if (!layer.cached_calls.contains(key)) {
      if (layer.cached_calls.size() >= kMostCalls) layer.cached_calls.clear();
      const at::NoGradGuard no_grad;
      Constraints constraints = file.constraints(name, problem, channels_last, training);
      constraints.room = room();
      const std::string sizes =
          problem.is_conv() || constraints.room || constraints.rules.max_workspace
              ? key
              : std::to_string(std::ilogb(problem.volume()));
      Decision& decision =
          layer.decisions[problem.sizeless() + circumstances + sizes + constraints.choice];
      const std::string where = problem.describe() + " in layer '" + name + "'";
      if (training && !problem.is_conv()) {
        if (!constraints.pin.empty() && constraints.pin != kStock) {
          throw Error("The pin '" + constraints.pin + "' cannot run " + where +
                      ": with gradients, only libtorch does. Use a NoGradGuard, or unpin it.");
        }
        decision = {kStock, "it needs gradients"};
      } else if (decision.name.empty()) {
        Trials trials(problem, constraints, operands, channels_last);
        decision = choose(trials, constraints, file.on_miss(), where);
      }
      const Solver solver = solver_for(decision.name, problem, channels_last);
      layer.packed_bytes[decision.name + problem.sizeless()] = solver.packed_bytes;
      if (!layer.packed) layer.packed = std::make_shared<PackedWeights>(file.reads_all_weights());
      layer.cached_calls[key] = std::make_shared<const CachedCall>(
          CachedCall{decision, problem.describe(), constraints.gradient_pin, solver, layer.packed});
    }
    if (!layer.last) order.push_back(name);
    return layer.last = layer.cached_calls.at(key);
  }

  std::optional<std::int64_t> room() const {
    std::optional<std::int64_t> left = memory_limit;
    std::int64_t workspace = 0;  // which a later layer's packed weights must leave room for
    for (const auto& [name, layer] : layers) {
      for (const auto& [kind, bytes] : layer.packed_bytes) left = left ? *left - bytes : left;
      for (const auto& [key, cached] : layer.cached_calls) {
        if (cached->decision.name != kStock)
          workspace = std::max(workspace, cached->solver.workspace);
      }
    }
    return left ? std::max<std::int64_t>(*left - workspace, 0) : left;
  }

  Tensors run(const std::string& name, const Problem& problem, const Tensors& operands) {
    PackedWeights none;
    if (!operands[0].numel()) return solver_for(kStock, problem, false).run(operands, none);
    const bool tracked = needs_gradients(operands);
    const auto found = cached_call(name, problem, operands, false, tracked);
    return tracked ? found->solver.run(operands, none) : found->run(operands);
  }

  // The caller holds the mutex.
  void choose_again() {
    for (auto& [name, layer] : layers) {
      if (layer.packed) layer.packed->clear();
      layer = {.last = layer.last};
    }
  }
};

Plan::Plan() : state_(std::make_shared<State>()) {}

Plan Plan::load(const std::string& path) {
  Plan plan;
  plan.state_->file = PlanFile(path);
  return plan;
}

at::Tensor Plan::convolve(const std::string& layer, const at::Tensor& input,
                          const at::Tensor& weight, const at::Tensor& bias,
                          const ConvOptions& options) const {
  if (!input.defined() || !weight.defined())
    throw Error("A convolution needs an input and a weight.");
  if (input.dim() == std::ssize(options.stride) + 1) {
    return convolve(layer, input.unsqueeze(0), weight, bias, options).squeeze(0);
  }
  const Problem problem = Problem::of_conv(input, weight, bias, options);
  const Tensors operands = {input, weight, bias};
  if (!input.numel()) return state_->run(layer, problem, operands)[0];
  const bool channels_last = suggests_channels_last(input) || suggests_channels_last(weight);
  const bool tracked = needs_gradients(operands);
  const auto cached = state_->cached_call(layer, problem, operands, channels_last,
                                          tracked && weight.requires_grad());
  const auto forward = [&] { return cached->run(operands)[0]; };
  if (!tracked) return forward();
  cached->packed->clear();  // an optimizer may write without raising the version
  return with_stock_gradients(forward, operands, problem.steps, cached->gradient_pin);
}

at::Tensor Plan::linear(const std::string& layer, const at::Tensor& input, const at::Tensor& weight,
                        const at::Tensor& bias) const {
  const Tensors operands = {input, weight, bias};
  return state_->run(layer, Problem::of_linear(operands), operands)[0];
}

at::Tensor Plan::attend(const std::string& layer, const at::Tensor& query, const at::Tensor& key,
                        const at::Tensor& value, const at::Tensor& mask, bool causal,
                        std::optional<double> scale) const {
  const Tensors operands = {query, key, value, mask};
  return state_->run(layer, Problem::of_attention(operands, causal, scale), operands)[0];
}

Tensors Plan::recur(const std::string& layer, const at::Tensor& input, Tensors state,
                    const Tensors& weights, const RnnOptions& options) const {
  const std::size_t states = options.cell == RnnOptions::kLstm ? 2 : 1;
  std::erase_if(state, [](Given it) { return !it.defined(); });
  if (!input.defined() || input.dim() != 3 || weights.size() < 2 || weights[1].dim() != 2 ||
      (!state.empty() && state.size() != states)) {
    throw Error(
        "A recurrent layer needs an input with three axes, its weights, and a whole state.");
  }
  Tensors operands = {options.batch_first ? input.transpose(0, 1) : input, {}, {}};
  const std::int64_t rows = options.layers * (1 + options.bidirectional),
                     batch = operands[0].size(1);
  const std::int64_t widths[] = {weights[1].size(1), weights[1].size(0) / 4};
  for (std::size_t at = 0; at < states; ++at)
    operands[1 + at] = state.empty() ? input.new_zeros({rows, batch, widths[at]}) : state[at];
  operands.insert(operands.end(), weights.begin(), weights.end());
  Tensors results = state_->run(layer, Problem::of_rnn(operands, options), operands);
  if (options.batch_first) results[0] = results[0].transpose(0, 1);
  return results;
}

std::string Plan::ran(const std::string& layer) const {
  const std::lock_guard lock(state_->mutex);
  const auto found = state_->layers.find(layer);
  if (found == state_->layers.end() || !found->second.last)
    throw Error("Layer '" + layer + "' has not run yet.");
  return found->second.last->decision.name;
}

std::string Plan::report() const {
  const std::lock_guard lock(state_->mutex);
  std::string lines;
  for (const std::string& name : state_->order) {
    const CachedCall& last = *state_->layers.at(name).last;
    lines +=
        c10::str(name, ": ", last.call, ": ", last.decision.name, " (", last.decision.why, ")\n");
  }
  return lines;
}

void Plan::pin(const std::string& layer, const std::string& candidate) const {
  const std::string name = normalized(candidate);
  if (!is_a_candidate(name)) {
    throw Error("The C++ library has no candidate '" + candidate + "'. Its families are torch, " +
                "winograd, direct, depthwise, strassen, gemm, simd, onednn, mkl, aten and cudnn.");
  }
  const std::lock_guard lock(state_->mutex);
  state_->file.pin(layer, name), state_->choose_again();
}

void Plan::limit_memory(std::int64_t bytes) const {
  if (bytes < 0) throw Error(c10::str("A memory limit must be 0 bytes or more, got ", bytes, "."));
  const std::lock_guard lock(state_->mutex);
  state_->memory_limit = bytes, state_->choose_again();
}

void Plan::refresh() const {
  const std::lock_guard lock(state_->mutex);
  for (auto& [name, layer] : state_->layers) {
    if (layer.packed) layer.packed->clear();
  }
}

}  // namespace torchplan

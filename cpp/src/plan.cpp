// Plan: picks a convolution's candidate as torchplan does in Python, and runs it.
#include <ATen/DeviceAccelerator.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torchplan/plan.h>

#include <chrono>
#include <cmath>
#include <mutex>

#include "candidates.h"
#include "plan_file.h"
#include "weights.h"

namespace torchplan {
namespace {

constexpr int kRounds = 7;
constexpr double kHopeless = 2.0;  // times the leader's, after the second round
constexpr double kNoise = 0.03;    // a gain below this keeps stock

struct Entrant {
  std::string name;
  Kernel kernel;
  at::Tensor weight;  // as the kernel takes it
  double seconds = INFINITY;
};

// Tries candidates on one problem, with the real weight and a made-up input.
class Trials {
 public:
  Trials(const Problem& problem, const Terms& terms, const at::Tensor& input,
         const at::Tensor& weight, const at::Tensor& bias, bool channels_last)
      : problem_(problem),
        terms_(terms),
        weight_(weight),
        bias_(bias),
        channels_last_(channels_last) {
    // A wrong kernel could look right on the caller's values. These use no generator.
    const at::Tensor count = at::arange(input.numel(), input.options().dtype(at::kDouble));
    input_ = at::empty_like(input).copy_(count.square().sin().view(input.sizes()));
  }

  // The members of a family that the terms let in and that are right. All, if it has no name.
  std::vector<Entrant> admitted(const std::string& family) {
    std::vector<std::string> names;
    for (const std::string& name : conv_candidates()) {
      if (family.empty() || belongs(name, family)) names.push_back(name);
    }
    if (names.empty()) names.push_back(family);  // such as a cuDNN engine
    std::vector<Entrant> entrants;
    for (const std::string& name : names) {
      try {
        entrants.push_back(admit(name));
      } catch (const c10::Error& failure) {
        reasons_ += c10::str("\n  ", name, ": ", failure.what_without_backtrace());
      } catch (const std::exception& refusal) {
        reasons_ += c10::str("\n  ", name, ": ", refusal.what());
      }
    }
    return entrants;
  }

  const std::string& reasons() const { return reasons_; }

  // Rivals take turns, and each is judged by its best time.
  Entrant fastest(std::vector<Entrant> entrants) const {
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

 private:
  Entrant admit(const std::string& name) {
    const Rules& rules = terms_.rules;
    if (!terms_.pin.empty() && !belongs(name, terms_.pin)) throw Error("the layer is pinned");
    constexpr std::string_view kUpcast = "upcast.";
    const std::string inner = name.starts_with(kUpcast) ? name.substr(kUpcast.size()) : name;
    for (const std::string& family : rules.exclude.value_or(std::vector<std::string>())) {
      if (belongs(name, family) || belongs(inner, family)) throw Error(family + " is excluded");
      const bool library =
          family == "aten" || family == (problem_.device.is_cuda() ? "cudnn" : "onednn");
      if (inner == kStock && library) throw Error("it may use " + family + ", which is excluded");
    }
    const Kernel kernel = prepare(name, problem_, channels_last_);
    const bool flagged = name != kStock && at::globalContext().deterministicAlgorithms();
    if (!kernel.deterministic && (flagged || rules.deterministic.value_or(false))) {
      throw Error("it is not deterministic");
    }
    if (kernel.workspace > rules.max_workspace.value_or(kernel.workspace)) {
      throw Error(c10::str("it needs ", kernel.workspace, " bytes of workspace, over the limit"));
    }
    Entrant entrant{name, kernel, kernel.pack ? kernel.pack(weight_) : weight_};
    if (name == kStock && !rules.tolerance) return entrant;
    const double error = relative_error(run(entrant).slice(0, -1), expected());
    if (error > rules.tolerance.value_or(default_tolerance(problem_))) {
      throw Error(c10::str("it is off by ", error, " of the largest output"));
    }
    return entrant;
  }

  // For the last image, in float64.
  const at::Tensor& expected() {
    const auto wide = [](const at::Tensor& it) { return it.defined() ? it.to(at::kDouble) : it; };
    if (!expected_.defined()) {
      const Kernel stock = prepare(kStock, problem_, false);
      expected_ = stock.run(wide(input_.slice(0, -1)), wide(weight_), wide(bias_));
    }
    return expected_;
  }

  at::Tensor run(const Entrant& entrant) const {
    return relayout(entrant.kernel.run(input_, entrant.weight, bias_), channels_last_);
  }

  double time(const Entrant& entrant) const {
    const auto now = [&] {
      if (!problem_.device.is_cpu()) at::accelerator::synchronizeDevice(problem_.device.index());
      return std::chrono::steady_clock::now();
    };
    const auto start = now();
    run(entrant);
    return std::chrono::duration<double>(now() - start).count();
  }

  const Problem& problem_;
  const Terms& terms_;
  at::Tensor input_, weight_, bias_, expected_;
  bool channels_last_;
  std::string reasons_;
};

Entrant choose(Trials& trials, const Terms& terms, const std::string& on_miss,
               const std::string& where) {
  const bool pinned = !terms.pin.empty();
  if (!terms.choice.empty() && (!pinned || belongs(terms.choice, terms.pin))) {
    if (const auto planned = trials.admitted(terms.choice); !planned.empty()) return planned[0];
    if (!pinned && on_miss != "error") {
      TORCH_WARN("The plan's choice cannot run ", where, ", so another does:", trials.reasons());
    }
  }
  if (!pinned && on_miss == "error") {
    throw Error("The plan has no choice that can run " + where + ", and on_miss is 'error'. " +
                "Tune with an example like this call." + trials.reasons());
  }
  if (!pinned && on_miss == "stock") {
    if (const auto stock = trials.admitted(kStock); !stock.empty()) return stock[0];
  }
  const std::vector<Entrant> entrants = trials.admitted(terms.pin);
  if (entrants.empty()) {
    const std::string cause =
        pinned ? "The pin '" + terms.pin + "' cannot run " : "The rules leave no candidate for ";
    throw Error(cause + where + ":" + trials.reasons());
  }
  return trials.fastest(entrants);
}

}  // namespace

// One problem in one layer, settled.
struct Route {
  std::string name, gradient_pin;
  Kernel kernel;
  ConvOptions steps;
  bool channels_last, reads_all_weights;
  PackedWeights packed;

  at::Tensor run(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias) {
    const at::NoGradGuard no_grad;
    return relayout(kernel.run(input, packed.get(kernel, weight, reads_all_weights), bias),
                    channels_last);
  }
};

namespace {

struct WithStockGradients : torch::autograd::Function<WithStockGradients> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            Route* route) {
    const auto& [stride, padding, dilation, groups, transposed, extra] = route->steps;
    context->save_for_backward({input, weight});
    context->saved_data["steps"] =
        std::tuple(stride, padding, dilation, transposed, extra, groups, bias.has_value());
    context->saved_data["pin"] = route->gradient_pin;
    route->packed.clear();  // an optimizer may write without raising the version
    return route->run(input, weight, bias.value_or(at::Tensor())).detach();
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 torch::autograd::variable_list grads) {
    if (const std::string pin = context->saved_data["pin"].toStringRef(); !pin.empty()) {
      throw Error("The pin '" + pin +
                  "' binds a convolution's gradients, and in C++ only libtorch " +
                  "computes those. Pin the forward direction alone.");
    }
    const auto saved = context->get_saved_variables();
    const auto steps = context->saved_data["steps"].toTupleRef().elements().vec();
    const std::array wanted = {context->needs_input_grad(0), context->needs_input_grad(1),
                               steps[6].toBool() && context->needs_input_grad(2)};
    const auto [input, weight, bias] = at::convolution_backward(
        grads[0], saved[0], saved[1], Sizes{grads[0].size(1)}, steps[0].toIntVector(),
        steps[1].toIntVector(), steps[2].toIntVector(), steps[3].toBool(), steps[4].toIntVector(),
        steps[5].toInt(), wanted);
    return {input, weight, wanted[2] ? bias : at::Tensor(), {}};
  }
};

bool suggests_channels_last(const at::Tensor& tensor) {
  return tensor.suggest_memory_format() != at::MemoryFormat::Contiguous;
}

}  // namespace

struct Plan::State {
  PlanFile file;
  std::mutex mutex;
  std::map<std::string, std::map<std::string, Route>> routes;  // by layer and signature
  std::map<std::string, std::string> ran;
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
  if (!input.numel()) return prepare(kStock, problem, false).run(input, weight, bias);
  const bool channels_last = suggests_channels_last(input) || suggests_channels_last(weight);
  const bool tracked =
      at::GradMode::is_enabled() &&
      (input.requires_grad() || weight.requires_grad() || (bias.defined() && bias.requires_grad()));
  const bool training = tracked && weight.requires_grad();

  std::unique_lock lock(state_->mutex);
  Route& route = state_->routes[layer][c10::str(problem.describe(), channels_last, training)];
  if (route.name.empty()) {
    const at::NoGradGuard no_grad;
    const Terms terms = state_->file.terms(layer, problem, channels_last, training);
    Trials trials(problem, terms, input, weight, bias, channels_last);
    const std::string where = problem.describe() + " in layer '" + layer + "'";
    const Entrant best = choose(trials, terms, state_->file.on_miss(), where);
    route.name = best.name, route.kernel = best.kernel, route.gradient_pin = terms.gradient_pin;
    route.steps = problem.steps, route.channels_last = channels_last;
    route.reads_all_weights = state_->file.reads_all_weights();
  }
  state_->ran[layer] = route.name;
  lock.unlock();
  if (!tracked) return route.run(input, weight, bias);
  const auto maybe_bias = bias.defined() ? std::optional(bias) : std::nullopt;
  return WithStockGradients::apply(input, weight, maybe_bias, &route);
}

std::string Plan::ran(const std::string& layer) const {
  const std::lock_guard lock(state_->mutex);
  const auto found = state_->ran.find(layer);
  if (found == state_->ran.end()) throw Error("Layer '" + layer + "' has not run yet.");
  return found->second;
}

void Plan::refresh() const {
  const std::lock_guard lock(state_->mutex);
  for (auto& [layer, routes] : state_->routes) {
    for (auto& [signature, route] : routes) route.packed.clear();
  }
}

}  // namespace torchplan

#include "plan_file.h"

#include <algorithm>
#include <cmath>
#include <fstream>

#include "candidates.h"

namespace torchplan {
namespace {

constexpr std::streamsize kMostPlanBytes = 32 << 20;

std::string normal_name(const Json& value) { return normalized(value.text()); }

Rules rules_from(const Json& given) {
  Rules rules;
  if (const Json& it = given["deterministic"]; !it.is_null()) rules.deterministic = it.flag();
  if (const Json& it = given["max_workspace"]; !it.is_null()) rules.max_workspace = it.integer();
  if (const Json& it = given["tolerance"]; !it.is_null()) rules.tolerance = it.number();
  if (const Json& it = given["exclude"]; !it.is_null()) {
    rules.exclude.emplace();
    for (const Json& name : it.items()) rules.exclude->push_back(normal_name(name));
  }
  return rules;
}

void overlay(Rules& base, const Rules& update) {
  if (update.deterministic) base.deterministic = update.deterministic;
  if (update.max_workspace) base.max_workspace = update.max_workspace;
  if (update.tolerance) base.tolerance = update.tolerance;
  if (update.exclude) base.exclude = update.exclude;
}

Json read_json(const std::string& path) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  const std::streamoff size = file.tellg();
  if (size > kMostPlanBytes) throw Error("it is not a file of at most 32 MiB");
  std::string text(std::max<std::streamoff>(size, 0), '\0');
  if (!file.seekg(0).read(text.data(), std::ssize(text))) throw Error("it cannot be read");
  if (text.find('\0') < 4) throw Error("it is in UTF-16 or UTF-32. For C++, save it as UTF-8");
  return Json::parse(text);
}

// This library has one set of kernels, so a twin on AVX2 runs as the candidate that it copies.
std::string original_name(const std::string& name) {
  constexpr std::string_view kTwin = "avx2.";
  return name.starts_with(kTwin) ? name.substr(kTwin.size()) : name;
}

// A pin that names no operation or direction binds only those that its family implements.
bool implements(const std::string& name, const Problem& problem, bool forward) {
  if (!problem.is_conv()) {
    const auto in_family = [&](const std::string& each) {
      return belongs(each, original_name(name));
    };
    return name == "auto" || std::ranges::any_of(candidates_for(problem), in_family);
  }
  const std::string family = name.substr(0, name.find('.'));
  const bool plain = !problem.steps.transposed;
  if (name.starts_with("avx2.gemm") || name == "strassen.linear") return false;
  for (const char* each : {"avx2", "nnpack", "direct.columns", "strassen", "onednn.post_ops",
                           "winograd.five", "winograd.strided", "winograd.stem"}) {
    if (name.starts_with(each)) return forward && problem.op == "conv2d";
  }
  if (name == "aten.depthwise") return forward && plain && problem.rank() <= 2;
  if (name == "onednn.prepacked") return forward && plain;
  if (family == "aten") return name == family || name == "aten.im2col";
  if (family == "gemm") return name == family || name == "gemm.patches";
  return family != "mkl" && family != "simd" && name != "gemm.cell";
}

// Nothing for a call that C++ does not make.
std::optional<Problem> problem_from(const Json& it) {
  Problem problem{normal_name(it["op"])};
  const std::string device = it["device"].text();
  const bool known = problem.is_conv() || problem.is_linear() || problem.is_attention() ||
                     (problem.is_rnn() && !it["packed"].integer());
  if (!known || it["direction"].text() != "forward" || (device != "cpu" && device != "cuda"))
    return std::nullopt;
  problem.dtype = dtype_named(it["dtype"].text()), problem.device = at::Device(device);
  problem.input = it["input"].integers(), problem.weight = it["weight"].integers();
  if (problem.input.size() < (problem.is_linear() ? 1 : 2))
    throw Error("an input has too few axes");
  problem.bias = it["bias"].flag();
  problem.steps = {it["stride"].integers(),
                   it["padding"].integers(),
                   it["dilation"].integers(),
                   it["groups"].integer(1),
                   false,
                   it["output_padding"].integers()};
  problem.steps.output_padding.resize(problem.steps.stride.size());
  problem.key = it["key"].integers(), problem.value_size = it["value_size"].integer();
  problem.masked = !it["mask"].text().empty(), problem.causal = it["causal"].flag();
  problem.rnn = {it["relu"].flag() ? RnnOptions::kRelu : RnnOptions::kTanh, it["layers"].integer(1),
                 it["biases"].flag(true), it["bidirectional"].flag()};
  problem.hidden = it["hidden"].integer(), problem.projection = it["projection"].integer();
  if (it["batch_first"].flag()) std::swap(problem.input[0], problem.input.at(1));
  return problem;
}

// How far a call is from one of the same kind. For a single query, a plan has any number of keys.
double distance(Problem planned, const Problem& call) {
  if (planned.key.size() == call.key.size() && !call.key.empty() && !planned.key.end()[-2])
    planned.key = call.key;
  if (planned.input == call.input && planned.key == call.key) return 0;
  return 1 + std::abs(std::log(planned.volume() / call.volume()));
}

}  // namespace

PlanFile::PlanFile(const std::string& path) try {
  const Json file = read_json(path);
  if (normal_name(file["format"]) != "torchplan-plan") throw Error("it is not a torchplan plan");
  // Version 2 adds narrow candidates beside those in full precision, which are the ones read here.
  if (const std::int64_t version = file["version"].integer(); version < 1 || version > 2) {
    throw Error(c10::str("it has format version ", version, ", and this release reads 1 to 2"));
  }
  on_miss_ = file["settings"]["on_miss"].text("tune");
  reads_all_weights_ = file["settings"]["weight_check"].text() == "full";
  rules_ = rules_from(file["settings"]["rules"]);
  for (const Json& layer : file["layers"].items()) layers_[layer.key()] = layer_from(layer);
} catch (const std::exception& cause) {
  throw Error("Cannot load the plan '" + path + "': " + cause.what() + ".");
}

PlanFile::Layer PlanFile::layer_from(const Json& given) {
  Layer layer{given["weight"].integers()};
  for (const Json& choice : given["choices"].items()) {
    const Json& it = choice["problem"];
    if (const auto problem = problem_from(it)) {
      layer.choices.push_back({normal_name(choice["candidate"]), *problem,
                               it["layout"].text() == "channels_last",
                               it["changing_weights"].flag()});
    }
  }
  for (const Json& pin : given["pins"].items()) {
    layer.pins.push_back(
        {normal_name(pin["candidate"]), pin["direction"].text(), normal_name(pin["op"])});
  }
  for (const Json& rules : given["rules"].items()) layer.rules[rules.key()] = rules_from(rules);
  return layer;
}

void PlanFile::pin(const std::string& layer, const std::string& candidate) {
  later_pins_.push_back({layer, {candidate, "forward", ""}});
}

Constraints PlanFile::constraints(const std::string& name, const Problem& problem,
                                  bool channels_last, bool training) const {
  Constraints constraints{.rules = rules_};
  const auto found = layers_.find(name);
  Layer layer = found == layers_.end() ? Layer() : found->second;
  for (const auto& [where, pin] : later_pins_) {
    if (where == "*" || belongs(name, where)) layer.pins.push_back(pin);
  }
  const bool weighs = problem.is_conv();  // a linear layer may use any of its module's weights
  if (weighs && !layer.weight.empty() && layer.weight != problem.weight) {
    throw Error(c10::str("The plan was made for another model: layer '", name, "' has the weight ",
                         at::IntArrayRef(layer.weight), " there, and ",
                         at::IntArrayRef(problem.weight), " here."));
  }
  for (const std::string& op : {std::string("*"), problem.op}) {
    if (layer.rules.contains(op)) overlay(constraints.rules, layer.rules.at(op));
  }

  const auto pin_for = [&](const std::string& direction) {
    std::string last;
    for (const Pin& pin : layer.pins) {
      const bool binds =
          pin.direction.empty()
              ? implements(pin.candidate, problem, direction == "forward") &&
                    (direction != "backward" || !problem.is_conv())
              : pin.direction == direction && implements(pin.candidate, problem, true);
      if (binds && (pin.op.empty() || pin.op == problem.op)) last = pin.candidate;
    }
    return last == "auto" || last == "fused" || last == "avx2" ? "" : original_name(last);
  };
  constraints.pin = pin_for("forward");
  for (const char* direction : {"grad_input", "grad_weight", "backward"}) {
    if (const std::string pin = pin_for(direction); !pin.empty() && pin != "torch") {
      constraints.gradient_pin = pin;
    }
  }

  // A convolution at another size is tuned again. The lengths of sequences vary too much for that.
  double nearest = on_miss_ == "nearest" && !problem.is_conv() ? INFINITY : 0.5;
  for (const Choice& choice : layer.choices) {
    if (choice.problem.sizeless() != problem.sizeless() || choice.channels_last != channels_last)
      continue;
    const double own =
        distance(choice.problem, problem) + 0.1 * (choice.changing_weights != training);
    if (own < nearest) nearest = own, constraints.choice = original_name(choice.candidate);
  }
  return constraints;
}

}  // namespace torchplan

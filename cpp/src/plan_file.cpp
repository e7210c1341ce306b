#include "plan_file.h"

#include <algorithm>
#include <cctype>
#include <fstream>

namespace torchplan {
namespace {

constexpr std::streamsize kMostPlanBytes = 32 << 20;

std::string normal_name(const Json& value) {
  std::string name = value.text();
  std::erase_if(name, [](unsigned char letter) { return std::isspace(letter); });
  for (char& letter : name) letter = std::tolower(static_cast<unsigned char>(letter));
  return name;
}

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
  return family != "mkl" && family != "simd";
}

bool same_call(const Problem& one, const Problem& other) {
  const auto fields = [](const Problem& it) {
    const ConvOptions& steps = it.steps;
    return std::tie(it.op, it.input, it.weight, it.bias, steps.stride, steps.padding,
                    steps.dilation, steps.groups, steps.output_padding);
  };
  return fields(one) == fields(other);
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
} catch (const Error& cause) {
  throw Error("Cannot load the plan '" + path + "': " + cause.what() + ".");
}

PlanFile::Layer PlanFile::layer_from(const Json& given) {
  Layer layer{given["weight"].integers()};
  for (const Json& choice : given["choices"].items()) {
    const Json& it = choice["problem"];
    Problem problem{normal_name(it["op"])};
    if (!problem.is_conv() || it["direction"].text() != "forward") continue;
    problem.input = it["input"].integers(), problem.weight = it["weight"].integers();
    problem.bias = it["bias"].flag();
    problem.steps = {it["stride"].integers(),
                     it["padding"].integers(),
                     it["dilation"].integers(),
                     it["groups"].integer(1),
                     false,
                     it["output_padding"].integers()};
    problem.steps.output_padding.resize(problem.steps.stride.size());
    layer.choices.push_back({normal_name(choice["candidate"]), it["dtype"].text(),
                             it["device"].text(), problem, it["layout"].text() == "channels_last",
                             it["changing_weights"].flag()});
  }
  for (const Json& pin : given["pins"].items()) {
    layer.pins.push_back(
        {normal_name(pin["candidate"]), pin["direction"].text(), normal_name(pin["op"])});
  }
  for (const Json& rules : given["rules"].items()) layer.rules[rules.key()] = rules_from(rules);
  return layer;
}

Terms PlanFile::terms(const std::string& name, const Problem& problem, bool channels_last,
                      bool training) const {
  Terms terms{.rules = rules_};
  const auto found = layers_.find(name);
  if (found == layers_.end()) return terms;
  const Layer& layer = found->second;
  if (!layer.weight.empty() && layer.weight != problem.weight) {
    throw Error(c10::str("The plan was made for another model: layer '", name, "' has the weight ",
                         at::IntArrayRef(layer.weight), " there, and ",
                         at::IntArrayRef(problem.weight), " here."));
  }
  for (const std::string& op : {std::string("*"), problem.op}) {
    if (layer.rules.contains(op)) overlay(terms.rules, layer.rules.at(op));
  }

  const auto pin_for = [&](const std::string& direction) {
    std::string last;
    for (const Pin& pin : layer.pins) {
      const bool binds =
          pin.direction.empty()
              ? implements(pin.candidate, problem, direction == "forward")
              : pin.direction == direction && implements(pin.candidate, problem, true);
      if (binds && (pin.op.empty() || pin.op == problem.op)) last = pin.candidate;
    }
    return last == "auto" || last == "fused" || last == "avx2" ? "" : original_name(last);
  };
  terms.pin = pin_for("forward");
  for (const char* direction : {"grad_input", "grad_weight"}) {
    if (const std::string pin = pin_for(direction); !pin.empty() && pin != "torch") {
      terms.gradient_pin = pin;
    }
  }

  for (const Choice& choice : layer.choices) {
    const bool fits = same_call(choice.problem, problem) && choice.channels_last == channels_last &&
                      choice.dtype == dtype_name(problem.dtype) &&
                      choice.device == c10::DeviceTypeName(problem.device.type(), true);
    if (fits && (terms.choice.empty() || choice.changing_weights == training)) {
      terms.choice = original_name(choice.candidate);
    }
  }
  return terms;
}

}  // namespace torchplan

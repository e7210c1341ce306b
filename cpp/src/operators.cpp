// The operators that packages call, as torchplan.compiling defines them.
#include <torch/library.h>

#include <mutex>
#include <set>

#include "attached.h"
#include "candidates.h"
#include "executor/bundle.h"
#include "stages.h"
#include "trials.h"

namespace torchplan {
namespace {

constexpr std::int64_t kCallFormat = 1, kTermsFormat = 2;
constexpr std::size_t kMostCached = 4096;

[[noreturn]] void damaged(const std::string& cause) {
  throw Error("The package is damaged: " + cause + ". Export the model again.");
}

// Never destroyed: libtorch's allocators and cuDNN may be gone by the time that it would be.
template <class Value, class Make>
std::shared_ptr<const Value> cached(const std::string& key, Make make) {
  static std::mutex mutex;
  static auto& all = *new std::unordered_map<std::string, std::shared_ptr<const Value>>;
  const std::lock_guard lock(mutex);
  if (const auto found = all.find(key); found != all.end()) return found->second;
  if (all.size() >= kMostCached) all.clear();
  return all.emplace(key, std::make_shared<const Value>(make())).first->second;
}

std::shared_ptr<const Json> read_call(std::string_view text, std::int64_t newest) {
  const auto call = cached<Json>(std::string(text), [&] {
    try {
      return Json::parse(text);
    } catch (const Error& cause) {
      damaged(cause.what());
    }
  });
  if ((*call)["format"].integer() <= newest) return call;
  throw Error("The package is from a later torchplan. Build against the one that exported it.");
}

bool is_channels_last(const Json& call) {
  return call["held"].flag() || call["layout"].text() == "channels_last";
}

// It is checked once for each kind of call: this may be another processor than the one that tuned.
Solver checked_solver(const Json& call, const Tensors& operands) {
  static std::set<std::string> checked;  // under the mutex of `cached`
  const Problem problem = Problem::of_call(call, operands);
  const std::string name = operands[0].numel() ? call["candidate"].text() : kStock;
  std::optional<Schedule> timed;
  if (const Json& it = call["schedule"]; !it.is_null())
    timed = {it.at(0).integer(), it.at(1).flag()};
  try {
    if (const std::string kind = name + problem.sizeless(); !checked.contains(kind)) {
      Trials(problem, {}, operands, is_channels_last(call)).admit(name);
      checked.insert(kind);
    }
    return solver_for(name, problem, is_channels_last(call), timed);
  } catch (const Error& refusal) {
    if (call["or_stock"].flag()) return solver_for(kStock, problem, is_channels_last(call));
    throw Error(c10::str("The package's candidate '", name, "' cannot run ", problem.describe(),
                         ": ", refusal.what(), ". Tune and export again on a machine like this."));
  }
}

Tensors solve(const Json& call, std::string_view text, const Tensors& operands) {
  std::string key(text);
  const auto append = [&](at::IntArrayRef numbers) {
    key.append(reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof numbers[0]);
  };
  for (Given it : operands) {
    if (it.defined()) append({it.dim(), std::int64_t(it.scalar_type()), it.get_device()});
    append(it.defined() ? it.sizes() : at::IntArrayRef({-1}));
  }
  const auto solver = cached<Solver>(key, [&] { return checked_solver(call, operands); });
  PackedWeights for_this_call;
  if (!solver->packed_bytes || call["changing"].flag()) return solver->run(operands, for_this_call);
  const auto make = [] { return std::make_unique<PackedWeights>(); };
  return solver->run(operands, attached_to<PackedWeights>(operands[1], make));
}

using Optional = const std::optional<at::Tensor>&;

at::Tensor chain(at::TensorList tensors, Optional weight, Optional bias, Optional residual,
                 Optional, std::string_view text) {
  const at::NoGradGuard no_grad;
  const auto parsed = read_call(text, kCallFormat);
  const Json &call = *parsed, &before = call["before"], &after = call["after"];
  if (tensors.size() <= vectors_in(before) + vectors_in(after))
    throw Error("A chain needs an input, and then each vector that its norms name.");
  const std::size_t parts = tensors.size() - vectors_in(before) - vectors_in(after);
  const at::Tensor none;
  at::Tensor x = parts > 1 ? at::cat(tensors.slice(0, parts), 1) : tensors[0];
  if (!before.is_null()) x = through(before, x, tensors.slice(parts), none, 1);
  x = solve(call, text, {x, weight.value_or(none), bias.value_or(none)})[0];
  const std::int64_t axis = call["op"].text() == "linear" ? x.dim() - 1 : 1;
  x = through(after, x, tensors.slice(parts + vectors_in(before)), residual.value_or(none), axis);
  return relayout(x, is_channels_last(call));
}

// The call says which of the operation's operands are tensors. A recurrent layer's are its input,
// the sizes of a packed sequence's steps, h, c, the dropout and its weights.
Tensors joint(at::TensorList tensors, Optional, Optional, std::string_view text) {
  const at::NoGradGuard no_grad;
  const auto call = read_call(text, kCallFormat);
  Tensors operands;
  std::size_t used = 0;
  for (const Json& role : (*call)["operands"].items())
    operands.push_back(role.is_text() ? tensors.at(used++) : at::Tensor());
  if (operands.size() < 6 || !(*call)["dense"].flag()) damaged("a call lacks its operands");
  if ((*call)["op"].text() == "scaled_dot_product_attention") {
    operands.resize(4);
  } else {
    operands.erase(operands.begin() + 4), operands.erase(operands.begin() + 1);
  }
  Tensors results = solve(*call, text, operands);
  for (at::Tensor& each : results) each = relayout(each, false);
  return results;
}

// The tensor itself, or a copy with the layout's strides.
at::Tensor laid_out(const at::Tensor& tensor, const TensorLayout& layout) {
  constexpr at::ScalarType kTypes[] = {at::kFloat, at::kBool, at::kLong};  // by Element
  if (!tensor.is_cpu() || tensor.scalar_type() != kTypes[int(layout.element)] ||
      tensor.sizes() != layout.sizes) {
    damaged("a program's inputs are not those that it was made for");
  }
  if (tensor.strides() == layout.strides && !tensor.is_neg()) return tensor;
  return at::empty_strided(layout.sizes, layout.strides, tensor.options()).copy_(tensor);
}

std::shared_ptr<const BundleCall> call_in(const at::Tensor& bundle, at::IntArrayRef sizes) try {
  if (!bundle.is_cpu() || bundle.scalar_type() != at::kByte || !bundle.is_contiguous())
    damaged("its programs are not in the CPU's memory");
  const auto make = [&] {
    return std::make_unique<Bundle>(bundle.const_data_ptr(), bundle.numel(), kernels());
  };
  if (auto call = attached_to<Bundle>(bundle, make).call_for(sizes.vec(), team())) return call;
  throw Error(c10::str("The package has no program for the sizes ", sizes,
                       ". Export the model with an example like this input."));
} catch (const std::invalid_argument& cause) {
  damaged(cause.what());
}

Tensors program(at::TensorList inputs, at::IntArrayRef numbers, at::IntArrayRef results,
                const at::Tensor& bundle) {
  const at::NoGradGuard no_grad;
  const auto call = call_in(bundle, numbers.slice(1));
  if (!inputs.empty() && !inputs.back().numel()) inputs = inputs.slice(0, inputs.size() - 1);
  if (inputs.size() != call->inputs.size()) damaged("a program has other inputs");
  Tensors arguments;
  for (Given each : inputs) arguments.push_back(laid_out(each, call->inputs[arguments.size()]));
  Sizes promised;
  for (const auto& [element, sizes, strides] : call->outputs) {
    promised.push_back(std::ssize(sizes));
    for (const Sizes* each : {&sizes, &strides})
      promised.insert(promised.end(), each->begin(), each->end());
    if (element != Element::kFloat) damaged("a program's result is no float");
  }
  if (results != promised) damaged("a program's results are not those that are expected");
  for (const TensorLayout& each : call->outputs)
    arguments.push_back(at::empty_strided(each.sizes, each.strides, at::kFloat));
  std::vector<float*> addresses;
  for (Given each : arguments) addresses.push_back(static_cast<float*>(each.data_ptr()));
  call->run(addresses.data(), scratch(call->scratch_floats(team().count)), team());
  return {arguments.begin() + inputs.size(), arguments.end()};
}

bool is_of_kind(const at::Tensor& input, const Json& kind) {
  return dtype_name(input.scalar_type()) == kind["dtype"].text() &&
         c10::DeviceTypeName(input.device().type(), true) == kind["device"].text();
}

[[noreturn]] void refuse(const std::string& wanted, at::TensorList inputs) {
  std::string got;
  for (Given it : inputs) {
    got += c10::str(got.empty() ? "" : " and ", dtype_name(it.scalar_type()), " ", it.sizes(),
                    " on ", it.device());
  }
  throw Error("The package was exported for " + wanted + ", and got " + got +
              ". Export the model with an example like this input, or with `dynamic` axes.");
}

Tensors admit_all(at::TensorList inputs, std::string_view text) {
  const auto terms = read_call(text, kTermsFormat);
  const std::vector<Json>& kinds = (*terms)["inputs"].items();
  std::vector<double> sizes;
  bool fits = kinds.size() == inputs.size();
  for (std::size_t at = 0; fits && at < inputs.size(); ++at) {
    fits = is_of_kind(inputs[at], kinds[at]) &&
           inputs[at].dim() == std::ssize(kinds[at]["order"].items());
    sizes.insert(sizes.end(), inputs[at].sizes().begin(), inputs[at].sizes().end());
  }
  const std::string formulas = (*terms)["formulas"].text();
  const auto words = cached<Words>(formulas, [&] { return Words(formulas); });
  if (!fits || !Reader(*words, sizes).evaluate(sizes)) refuse((*terms)["described"].text(), inputs);
  const at::NoGradGuard no_grad;
  Tensors copies;
  for (Given it : inputs) {
    const Json& kind = kinds[copies.size()];
    copies.push_back(
        kind["copied"].flag(true)
            ? at::empty_permuted(it.sizes(), kind["order"].integers(), it.options()).copy_(it)
            : it.new_empty({0}));
  }
  return copies;
}

// Release 0.1 has one of these for each input.
at::Tensor admit(const at::Tensor& input, std::string_view text) {
  const auto terms = read_call(text, kTermsFormat);
  const Sizes sizes = (*terms)["sizes"].integers();
  if (input.sizes() != sizes || !is_of_kind(input, *terms)) {
    refuse(c10::str("a ", (*terms)["dtype"].text(), " input of the sizes ", at::IntArrayRef(sizes),
                    " on ", (*terms)["device"].text()),
           input);
  }
  const at::NoGradGuard no_grad;
  return at::empty_strided(sizes, (*terms)["strides"].integers(), input.options()).copy_(input);
}

}  // namespace

TORCH_LIBRARY(torchplan, library) {
  library.def(
      "chain(Tensor[] tensors, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? layer, "
      "str call) -> Tensor");
  library.def("joint(Tensor[] tensors, Tensor? seed, Tensor? layer, str call) -> Tensor[]");
  library.def(
      "program(Tensor[] inputs, SymInt[] numbers, SymInt[] results, Tensor bundle) -> Tensor[]");
  library.def("admit(Tensor input, str terms) -> Tensor");
  library.def("admit.all(Tensor[] inputs, str terms) -> Tensor[]");
}

TORCH_LIBRARY_IMPL(torchplan, CompositeExplicitAutograd, library) {
  library.impl("chain", chain);
  library.impl("joint", joint);
  library.impl("program", program);
  library.impl("admit", admit);
  library.impl("admit.all", admit_all);
}

}  // namespace torchplan

// The operators that packages call, as torchplan.compiling defines them.
#include <torch/library.h>

#include <limits>
#include <map>
#include <mutex>

#include "candidates.h"
#include "step.h"
#include "weights.h"

namespace torchplan {
namespace {

constexpr std::int64_t kCallFormat = 1;

const float* address_of(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<float>() : nullptr;
}

void require_floats(const at::Tensor& tensor, bool fits, const char* what) {
  if (!(fits && tensor.is_cpu() && tensor.scalar_type() == at::kFloat)) {
    throw Error(c10::str("A chain's ", what, " must be float32 on the CPU, and of its sizes."));
  }
}

// Pointwise work on one side of a kernel.
class Stage {
 public:
  Stage(const Json& stage, Index channels)
      : channels_(channels), zeros_(channels), ones_(channels, 1) {
    constexpr std::string_view kRoles[] = {"weight", "bias", "mean", "variance"};
    for (const Json& norm : stage["norms"].items()) {
      norms_.push_back({{}, float(norm["epsilon"].number())});
      for (const Json& name : norm["vectors"].items()) {
        const auto role = std::ranges::find(kRoles, name.text()) - kRoles;
        if (role == std::ssize(kRoles)) throw Error("A norm has no vector '" + name.text() + "'.");
        norms_.back().roles.push_back(role), ++vectors_;
      }
    }
    constexpr float kInfinity = std::numeric_limits<float>::infinity();
    static const std::map<std::string, Ending> kEndings = {
        {"", {Activation::kClamp, -kInfinity, kInfinity}},
        {"relu", {Activation::kClamp, 0, kInfinity}},
        {"relu6", {Activation::kClamp, 0, 6}},
        {"hardtanh", {Activation::kClamp, -1, 1}},
        {"leaky_relu", {Activation::kLeakyRelu, 0.01f}},
        {"hardswish", {Activation::kHardswish}},
        {"silu", {Activation::kSilu}},
        {"gelu", {Activation::kGelu}},
        {"gelu_tanh", {Activation::kGeluTanh}}};
    const std::string name = stage["activation"].text();
    if (!kEndings.contains(name)) throw Error("The C++ library has no activation '" + name + "'.");
    const Ending& usual = kEndings.at(name);
    ending_ = {usual.kind, float(stage["low"].number(usual.low)),
               float(stage["high"].number(usual.high))};
    empty_ = norms_.empty() && name.empty();
  }

  bool empty() const { return empty_; }
  std::size_t vectors() const { return vectors_; }

  Step step(const at::Tensor& bias, at::TensorList vectors) const {
    Step result(channels_, address_of(bias.defined() ? relayout(bias, false) : bias));
    auto next = vectors.begin();
    for (const Norm& norm : norms_) {
      at::Tensor dense[4];
      const float* values[4] = {nullptr, nullptr, zeros_.data(), ones_.data()};
      for (const auto role : norm.roles) {
        require_floats(*next, next->numel() == channels_, "vectors");
        dense[role] = next++->resolve_neg().contiguous();
        values[role] = address_of(dense[role]);
      }
      result = result.normalized(values[0], values[1], values[2], values[3], norm.epsilon);
    }
    return result.activated(ending_.kind, ending_.low, ending_.high);
  }

 private:
  struct Norm {
    std::vector<std::ptrdiff_t> roles;
    float epsilon;
  };
  struct Ending {
    Activation kind;
    float low = 0, high = 0;
  };

  Index channels_;
  std::vector<float> zeros_, ones_;
  std::vector<Norm> norms_;
  std::size_t vectors_ = 0;
  Ending ending_;
  bool empty_;
};

struct ChainOperands {
  at::TensorList tensors;  // the parts, and then the vectors that the norms name
  at::Tensor weight, bias, residual;
};

at::TensorList parts_of(const Json& call, at::TensorList tensors) {
  std::int64_t count = std::ssize(tensors);
  for (const char* stage : {"before", "after"}) {
    for (const Json& norm : call[stage]["norms"].items())
      count -= std::ssize(norm["vectors"].items());
  }
  if (count < 1) throw Error("A chain needs an input, and then each vector that its norms name.");
  return tensors.slice(0, count);
}

// Of the sizes that the parts have side by side, and with no memory behind it.
at::Tensor blank_input(at::TensorList parts) {
  if (parts.size() == 1) return parts[0];
  Sizes sizes = parts[0].sizes().vec();
  for (const at::Tensor& part : parts) {
    require_floats(part,
                   part.dim() == 4 && sizes.size() == 4 && part.size(0) == sizes[0] &&
                       part.size(2) == sizes[2] && part.size(3) == sizes[3],
                   "parts");
    if (&part != &parts[0]) sizes[1] += part.size(1);
  }
  return at::empty({}, at::kFloat).expand(sizes);
}

// One call on operands of one signature.
class Chain {
 public:
  Chain(const Json& call, const ChainOperands& given)
      : parts_(parts_of(call, given.tensors).size()),
        problem_(Problem::of_call(call, blank_input(given.tensors.slice(0, parts_)), given.weight,
                                  given.bias)),
        axis_(problem_.is_linear() ? std::ssize(problem_.input) - 1 : 1),
        before_(call["before"], problem_.input[axis_]),
        after_(call["after"], problem_.output[axis_]),
        gathers_(parts_ > 1 || !before_.empty()),
        finishes_(given.residual.defined() || !after_.empty()),
        changing_(call["changing"].flag()),
        held_(call["held"].flag()),
        channels_last_(held_ || call["layout"].text() == "channels_last") {
    const bool image = problem_.is_conv() && problem_.rank() == 2;
    if (gathers_) require_floats(given.tensors[0], image, "parts");
    if (finishes_) require_floats(given.tensors[0], image || problem_.is_linear(), "input");
    if (given.residual.defined()) {
      require_floats(given.residual, given.residual.sizes() == problem_.output, "residual");
    }
    const std::string name = call["candidate"].text();
    std::optional<NativeRecipe> recipe;
    if (const Json& schedule = call["schedule"]; !schedule.is_null()) {
      recipe = {call["kernel"].text(), Schedule{schedule.at(0).integer(), schedule.at(1).flag()}};
    }
    try {
      kernel_ = prepare(name, problem_, channels_last_, recipe);
    } catch (const Error& refusal) {
      throw Error(c10::str("The package's candidate '", name, "' cannot run ", problem_.describe(),
                           ": ", refusal.what(),
                           ". Tune and export again on a machine like this."));
    }
    // Stock PyTorch was timed on the layout that it would have been given.
    wants_contiguous_ = name == kStock && problem_.is_conv() && call["layout"].is_null();
  }

  at::Tensor run(const ChainOperands& given) {
    const bool image = !problem_.is_linear(), one_pass = kernel_.fused && (held_ || !image);
    std::vector<at::Tensor> parts = given.tensors.slice(0, parts_).vec();
    if (gathers_ || one_pass) {
      for (at::Tensor& part : parts) part = relayout(part, image);
    }
    std::optional<Step> first;
    if (!before_.empty()) first = before_.step({}, given.tensors.slice(parts_));
    const Pointwise first_view = first ? first->view() : Pointwise{};
    const Pointwise* before = first ? &first_view : nullptr;
    if (gathers_ && !(one_pass && kernel_.fused->gathers())) {
      const at::Tensor gathered = take_image(problem_.input);
      gather(parts, 1, std::exchange(before, nullptr), nullptr, gathered);
      parts = {gathered};
    }

    const at::Tensor weight =
        changing_ && kernel_.pack ? kernel_.pack(given.weight) : packed_.get(kernel_, given.weight);
    const at::Tensor residual =
        given.residual.defined() ? relayout(given.residual, image) : at::Tensor();
    const at::TensorList vectors = given.tensors.slice(parts_ + before_.vectors());
    if (one_pass) {
      const at::Tensor result =
          image ? take_image(problem_.output) : at::empty(problem_.output, at::kFloat);
      const Step after = after_.step(given.bias, vectors);
      kernel_.fused->launch(parts, before, weight, after.view(), address_of(residual), result);
      return result;
    }
    at::Tensor result =
        kernel_.run(wants_contiguous_ ? relayout(parts[0], false) : parts[0], weight, given.bias);
    if (finishes_) {
      const Step after = after_.step({}, vectors);
      const Pointwise view = after.view();
      result = relayout(result, image);
      gather(result, axis_, &view, address_of(residual), result);
    }
    return relayout(result, channels_last_);
  }

 private:
  std::size_t parts_;
  Problem problem_;
  std::int64_t axis_;  // of the channels
  Stage before_, after_;
  bool gathers_, finishes_, changing_, held_, channels_last_, wants_contiguous_;
  Kernel kernel_;
  PackedWeights packed_;
};

Json read_call(std::string_view text) {
  try {
    Json call = Json::parse(text);
    if (call["format"].integer() <= kCallFormat) return call;
  } catch (const Error& cause) {
    throw Error(c10::str("The package is damaged: ", cause.what(), ". Export the model again."));
  }
  throw Error("The package is from a later torchplan. Build against the one that exported it.");
}

void append_signature(const at::Tensor& tensor, std::string& key) {
  const std::int64_t traits[] = {tensor.defined() ? tensor.dim() : -1,
                                 tensor.defined() ? std::int64_t(tensor.scalar_type()) : 0,
                                 tensor.defined() ? tensor.get_device() : 0};
  key.append(reinterpret_cast<const char*>(traits), sizeof traits);
  if (!tensor.defined()) return;
  key.append(reinterpret_cast<const char*>(tensor.sizes().data()), tensor.dim() * sizeof traits[0]);
}

Chain& chain_for(std::string_view call, const ChainOperands& operands) {
  static std::mutex mutex;
  // Never destroyed: libtorch's allocators and cuDNN may be gone by the time that it would be.
  static auto& chains = *new std::unordered_map<std::string, std::unique_ptr<Chain>>;
  std::string key(call);
  for (const at::Tensor& each : operands.tensors) append_signature(each, key);
  for (const at::Tensor* each : {&operands.weight, &operands.bias, &operands.residual}) {
    append_signature(*each, key);
  }
  const std::lock_guard lock(mutex);
  std::unique_ptr<Chain>& found = chains[key];
  if (!found) found = std::make_unique<Chain>(read_call(call), operands);
  return *found;
}

using Optional = const std::optional<at::Tensor>&;

at::Tensor chain(at::TensorList tensors, Optional weight, Optional bias, Optional residual,
                 Optional, std::string_view call) {
  const at::NoGradGuard no_grad;
  const at::Tensor none;
  const ChainOperands operands{tensors, weight.value_or(none), bias.value_or(none),
                               residual.value_or(none)};
  return chain_for(call, operands).run(operands);
}

at::Tensor admit(const at::Tensor& input, std::string_view text) {
  const Json terms = read_call(text);
  const Sizes sizes = terms["sizes"].integers();
  const std::string dtype = terms["dtype"].text(), device = terms["device"].text();
  if (input.sizes() != sizes || dtype_name(input.scalar_type()) != dtype ||
      c10::DeviceTypeName(input.device().type(), true) != device) {
    throw Error(c10::str("The package was exported for a ", dtype, " input of the sizes ",
                         at::IntArrayRef(sizes), " on ", device, ", and got ",
                         dtype_name(input.scalar_type()), " ", input.sizes(), " on ",
                         input.device(), ". Export the model with an example like this input."));
  }
  const at::NoGradGuard no_grad;
  return at::empty_strided(sizes, terms["strides"].integers(), input.options()).copy_(input);
}

}  // namespace

TORCH_LIBRARY(torchplan, library) {
  library.def(
      "chain(Tensor[] tensors, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? layer, "
      "str call) -> Tensor");
  library.def("admit(Tensor input, str terms) -> Tensor");
}

TORCH_LIBRARY_IMPL(torchplan, CompositeExplicitAutograd, library) {
  library.impl("chain", chain);
  library.impl("admit", admit);
}

}  // namespace torchplan

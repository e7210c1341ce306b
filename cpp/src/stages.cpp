#include "stages.h"

namespace torchplan {
namespace {

at::Tensor activated(const Json& stage, const at::Tensor& x) {
  const std::string name = stage["activation"].text();
  if (name.empty()) return x;
  if (name == "relu") return x.relu();
  if (name == "relu6") return at::relu6(x);
  if (name == "hardtanh") return x.clamp(stage["low"].number(-1), stage["high"].number(1));
  if (name == "leaky_relu") return at::leaky_relu(x, stage["low"].number(0.01));
  if (name == "hardswish") return at::hardswish(x);
  if (name == "silu") return at::silu(x);
  if (name == "gelu" || name == "gelu_tanh") return at::gelu(x, name == "gelu" ? "none" : "tanh");
  throw Error("The C++ library has no activation '" + name + "'.");
}

}  // namespace

std::size_t vectors_in(const Json& stage) {
  std::size_t count = 0;
  for (const Json& norm : stage["norms"].items()) count += norm["vectors"].items().size();
  return count;
}

at::Tensor through(const Json& stage, at::Tensor x, at::TensorList vectors,
                   const at::Tensor& residual, std::int64_t axis) {
  Sizes along(x.dim() - axis, 1);
  along[0] = x.size(axis);
  auto next = vectors.begin();
  for (const Json& norm : stage["norms"].items()) {
    const at::Tensor zero = x.new_zeros({}), one = x.new_ones({});
    std::map<std::string, at::Tensor> own = {
        {"weight", one}, {"bias", zero}, {"mean", zero}, {"variance", one}};
    for (const Json& name : norm["vectors"].items()) own.at(name.text()) = next++->reshape(along);
    const at::Tensor scale = own["weight"] / (own["variance"] + norm["epsilon"].number()).sqrt();
    x = at::addcmul(own["bias"] - own["mean"] * scale, x, scale);
  }
  if (residual.defined() && residual.sizes() != x.sizes())
    throw Error("A chain's residual must be of its result's sizes.");
  return activated(stage, residual.defined() ? x + residual : x);
}

}  // namespace torchplan

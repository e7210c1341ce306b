#include "gradients.h"

#include <torch/csrc/autograd/custom_function.h>

namespace torchplan {
namespace {

struct WithStockGradients : torch::autograd::Function<WithStockGradients> {
  struct Call {
    const std::function<at::Tensor()>& forward;
    const ConvOptions& steps;
    const std::string& pin;
  };

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            const Call* call) {
    const auto& [stride, padding, dilation, groups, transposed, extra] = call->steps;
    context->save_for_backward({input, weight});
    context->saved_data["steps"] =
        std::tuple(stride, padding, dilation, transposed, extra, groups, bias.has_value());
    context->saved_data["pin"] = call->pin;
    return call->forward().detach();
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

}  // namespace

at::Tensor with_stock_gradients(const std::function<at::Tensor()>& forward, const Tensors& operands,
                                const ConvOptions& steps, const std::string& pin) {
  const WithStockGradients::Call call{forward, steps, pin};
  const auto bias = operands[2].defined() ? std::optional(operands[2]) : std::nullopt;
  return WithStockGradients::apply(operands[0], operands[1], bias, &call);
}

}  // namespace torchplan

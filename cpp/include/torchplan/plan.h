// Runs the layers of a model written in C++ on the candidates that a plan file gives them.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/pad.h>
#include <torchplan/error.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

namespace torchplan {

// The arguments of at::convolution. Each list has one number for each spatial axis.
struct ConvOptions {
  std::vector<std::int64_t> stride, padding, dilation;
  std::int64_t groups = 1;
  bool transposed = false;
  std::vector<std::int64_t> output_padding = {};
};

// The arguments of at::lstm and its kin, without dropout.
struct RnnOptions {
  enum Cell { kLstm, kGru, kTanh, kRelu } cell;
  std::int64_t layers = 1;
  bool biases = true, bidirectional = false, batch_first = false;
};

// Copies share their choices and their packed weights. Threads may share one too.
class Plan {
 public:
  // One with no choices, which tunes every layer when it first meets it.
  Plan();
  static Plan load(const std::string& path);

  // `layer` is the name in the plan. `bias` may be undefined. Gradients are stock libtorch's.
  at::Tensor convolve(const std::string& layer, const at::Tensor& input, const at::Tensor& weight,
                      const at::Tensor& bias, const ConvOptions& options) const;

  // Where these three need gradients, stock libtorch runs.
  at::Tensor linear(const std::string& layer, const at::Tensor& input, const at::Tensor& weight,
                    const at::Tensor& bias = {}) const;

  // As at::scaled_dot_product_attention. The keys and values may have fewer heads than the query.
  at::Tensor attend(const std::string& layer, const at::Tensor& query, const at::Tensor& key,
                    const at::Tensor& value, const at::Tensor& mask = {}, bool causal = false,
                    std::optional<double> scale = std::nullopt) const;

  // `state` is h, and c for an LSTM, or nothing for zeros. Gives the output and then the last
  // state.
  std::vector<at::Tensor> recur(const std::string& layer, const at::Tensor& input,
                                std::vector<at::Tensor> state,
                                const std::vector<at::Tensor>& weights, const RnnOptions&) const;

  // Stands in for `module(input, state...)`, with a torch::nn::Conv2d or any of its kin, a Linear,
  // an LSTM, a GRU or an RNN.
  template <class Module, class... States>
  auto run(const std::string& layer, const Module& module, const at::Tensor& input,
           const States&... state) const;

  // The candidate of the layer's last call.
  std::string ran(const std::string& layer) const;

  // A line for each layer that has run: its last call, its candidate, and why that one.
  std::string report() const;

  // Holds a layer and those inside it to a candidate or a family, such as "winograd". "*" is every
  // layer that has such a candidate, and the candidate "auto" unpins.
  void pin(const std::string& layer, const std::string& candidate) const;

  // Bounds all packed weights and any one call's workspace together. Stock libtorch always fits.
  void limit_memory(std::int64_t bytes) const;

  // Drops the packed weights, for after a write that left a weight's version as it was.
  void refresh() const;

 private:
  template <class Conv>
  at::Tensor run_convolution(const std::string& layer, const Conv&, const at::Tensor& input) const;

  template <class Rnn, class... States>
  auto run_recurrent(const std::string& layer, const Rnn&, const at::Tensor& input,
                     const States&...) const;

  struct State;
  std::shared_ptr<State> state_;
};

template <class Module, class... States>
auto Plan::run(const std::string& layer, const Module& module, const at::Tensor& input,
               const States&... state) const {
  if constexpr (requires { module->options_base; }) {
    return run_recurrent(layer, module, input, state...);
  } else if constexpr (requires { module->options.in_features(); }) {
    return linear(layer, input, module->weight, module->bias, state...);
  } else {
    return run_convolution(layer, module, input, state...);
  }
}

template <class Rnn, class... States>
auto Plan::run_recurrent(const std::string& layer, const Rnn& rnn, const at::Tensor& input,
                         const States&... state) const {
  const auto& given = rnn->options_base;
  if (rnn->is_training() && given.dropout() > 0 && given.num_layers() > 1)
    throw Error("A plan cannot drop out in layer '" + layer + "'. Call eval(), or the module.");
  // The variant's order is that of RnnOptions::Cell.
  const RnnOptions options{RnnOptions::Cell(given.mode().index()), given.num_layers(), given.bias(),
                           given.bidirectional(), given.batch_first()};
  if constexpr (requires { rnn->options.proj_size(); }) {
    std::vector<at::Tensor> first;
    ((first = {std::get<0>(state), std::get<1>(state)}), ...);
    const auto all = recur(layer, input, first, rnn->all_weights(), options);
    return std::tuple(all[0], std::tuple(all[1], all[2]));
  } else {
    const auto all = recur(layer, input, {state...}, rnn->all_weights(), options);
    return std::tuple(all[0], all[1]);
  }
}

template <class Conv>
at::Tensor Plan::run_convolution(const std::string& layer, const Conv& conv,
                                 const at::Tensor& input) const {
  const auto& given = conv->options;
  const auto list = [](const auto& sizes) { return at::IntArrayRef(sizes).vec(); };
  ConvOptions options{
      list(given.stride()), {}, list(given.dilation()), given.groups(), given.transposed()};
  if (options.transposed) options.output_padding = list(given.output_padding());

  // The variants' orders: numbers, valid, same; and zeros, reflect, replicate, circular.
  const auto* numbers = std::get_if<0>(&given.padding());
  const bool same = given.padding().index() == 2;
  const char* const modes[] = {"constant", "reflect", "replicate", "circular"};
  const std::size_t mode = given.padding_mode().index();

  std::vector<std::int64_t> margins;  // for at::pad, which starts with the last axis
  bool pads_itself = mode == 0;
  for (std::size_t axis = 0; axis < options.stride.size(); ++axis) {
    const std::int64_t reach = options.dilation[axis] * (conv->weight.size(axis + 2) - 1);
    const std::int64_t total = numbers ? 2 * (*numbers)->at(axis) : same ? reach : 0;
    margins.insert(margins.begin(), {total / 2, total - total / 2});
    options.padding.push_back(total / 2);
    pads_itself = pads_itself && total % 2 == 0;
  }
  if (pads_itself) return convolve(layer, input, conv->weight, conv->bias, options);
  options.padding.assign(options.padding.size(), 0);
  return convolve(layer, at::pad(input, margins, modes[mode]), conv->weight, conv->bias, options);
}

}  // namespace torchplan

// Problem: the forward direction of one call, without tensors.
#pragma once

#include <ATen/ATen.h>
#include <torchplan/plan.h>

#include <string>
#include <vector>

#include "json.h"

namespace torchplan {

using Sizes = std::vector<std::int64_t>;
using Tensors = std::vector<at::Tensor>;

// The operands are an input, a weight and a bias, of which the last two may be undefined. Those of
// attention are a query, a key, a value and a mask. A recurrent layer has an input with time as its
// first axis, h, c and its weights.
struct Problem {
  std::string op;  // as in a plan, such as "conv2d"
  at::ScalarType dtype;
  at::Device device = at::kCPU;
  Sizes input, weight, output;
  bool bias = false;
  ConvOptions steps;  // of a convolution or of a pooling

  Sizes window;  // of a pooling; none if it is adaptive
  bool ceil_mode = false, count_padding = true;
  std::optional<std::int64_t> divisor;

  Sizes key;  // of attention
  std::int64_t value_size = 0;
  bool masked = false, causal = false;
  std::optional<double> scale;

  RnnOptions rnn{};
  std::int64_t hidden = 0, projection = 0;

  // Each throws unless stock libtorch would take the operands.
  static Problem of_conv(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                         const ConvOptions&);
  static Problem of_linear(const Tensors&);
  static Problem of_attention(const Tensors&, bool causal, std::optional<double> scale);
  static Problem of_rnn(const Tensors&, const RnnOptions&);
  static Problem of_call(const Json& call, const Tensors&);

  bool is_conv() const { return op.starts_with("conv"); }
  bool is_linear() const { return op == "linear"; }
  bool is_attention() const { return op == "scaled_dot_product_attention"; }
  bool is_rnn() const { return op == "lstm" || op == "gru" || op == "rnn"; }
  std::int64_t rank() const { return std::ssize(input) - 2; }
  Sizes filter() const { return {weight.begin() + 2, weight.end()}; }
  std::int64_t rows() const;  // of a linear layer
  std::int64_t bytes_of(const Sizes&) const;
  Problem in_2d() const;  // a 1-D convolution as a 2-D one with a single row
  std::string describe() const;
  std::string sizeless() const;  // the same without batches and lengths
  double volume() const;         // a measure of those
};

std::string dtype_name(at::ScalarType);
at::ScalarType dtype_named(const std::string&);
Sizes strides_of(at::IntArrayRef sizes, bool channels_last);

// In lower case, and without spaces.
std::string normalized(std::string name);

// Whether a candidate has this name, or belongs to this family.
bool belongs(std::string_view name, std::string_view family);

}  // namespace torchplan

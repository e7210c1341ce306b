#include "problem.h"

#include <ATen/ExpandUtils.h>
#include <c10/util/accumulate.h>

#include <algorithm>

namespace torchplan {
namespace {

Problem basics(std::string op, const at::Tensor& input, const at::Tensor& weight,
               const at::Tensor& bias) {
  if (!input.defined()) throw Error("A call of " + op + " needs an input.");
  for (const at::Tensor* each : {&input, &weight, &bias}) {
    if (!each->defined()) continue;
    if (each->layout() != at::kStrided || each->is_nested() || !each->is_floating_point() ||
        each->scalar_type() != input.scalar_type() || each->device() != input.device()) {
      throw Error("The operands of " + op + " must be dense, of one floating type, on one device.");
    }
  }
  Problem problem{std::move(op), input.scalar_type(), input.device(), input.sizes().vec()};
  if (weight.defined()) problem.weight = weight.sizes().vec();
  problem.bias = bias.defined();
  return problem;
}

void require(bool holds, const Problem& problem) {
  if (!holds) throw Error("No call has these sizes and options: " + problem.describe() + ".");
}

bool are_at_least(const Sizes& sizes, std::int64_t least, std::int64_t count) {
  return std::ssize(sizes) == count &&
         std::ranges::all_of(sizes, [&](auto n) { return n >= least; });
}

bool fits(const at::Tensor& bias, std::int64_t channels) {
  return !bias.defined() || (bias.dim() == 1 && bias.size(0) == channels);
}

Problem pool_problem(const std::string& op, const at::Tensor& input, const Json& options) {
  Problem problem = basics(op, input, {}, {});
  auto& [stride, padding, dilation, groups, transposed, extra] = problem.steps;
  problem.window = options["kernel"].integers(), stride = options["stride"].integers();
  padding = options["padding"].integers(), dilation = options["dilation"].integers();
  problem.ceil_mode = options["ceil_mode"].flag();
  problem.count_padding = options["count_include_pad"].flag(true);
  if (!options["divisor"].is_null()) problem.divisor = options["divisor"].integer();

  Sizes sides = options["size"].integers();
  require(input.dim() == 4, problem);
  if (op != "adaptive_avg_pool2d") {
    require(are_at_least(problem.window, 1, 2) && are_at_least(stride, 1, 2) &&
                are_at_least(padding, 0, 2) && are_at_least(dilation, 1, 2) && problem.divisor != 0,
            problem);
    for (int axis = 0; axis < 2; ++axis) {
      const std::int64_t size = input.size(axis + 2), step = stride[axis], pad = padding[axis];
      const std::int64_t room = size + 2 * pad - dilation[axis] * (problem.window[axis] - 1) - 1 +
                                (problem.ceil_mode ? step - 1 : 0);
      require(room >= 0 && 2 * pad <= problem.window[axis], problem);
      const bool starts_in_padding = problem.ceil_mode && room / step * step >= size + pad;
      sides.push_back(room / step + 1 - starts_in_padding);
    }
  }
  require(are_at_least(sides, 1, 2), problem);
  problem.output = {input.size(0), input.size(1), sides[0], sides[1]};
  return problem;
}

}  // namespace

Problem Problem::of_conv(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                         const ConvOptions& options) {
  const std::int64_t rank = std::ssize(options.stride), groups = options.groups;
  const bool transposed = options.transposed;
  Problem problem =
      basics(c10::str(transposed ? "conv_transpose" : "conv", rank, "d"), input, weight, bias);
  problem.steps = options;
  Sizes& extra = problem.steps.output_padding;
  if (extra.empty() || !transposed) extra.assign(rank, 0);
  require(rank >= 1 && rank <= 3 && input.dim() == rank + 2 && groups >= 1 &&
              are_at_least(problem.weight, 1, rank + 2) && are_at_least(options.stride, 1, rank) &&
              are_at_least(options.padding, 0, rank) && are_at_least(options.dilation, 1, rank) &&
              are_at_least(extra, 0, rank),
          problem);
  const std::int64_t outer = weight.size(0), inner = weight.size(1) * groups;
  problem.output = {input.size(0), transposed ? inner : outer};
  require(outer % groups == 0 && input.size(1) == (transposed ? outer : inner) &&
              fits(bias, problem.output[1]),
          problem);
  for (std::int64_t axis = 0; axis < rank; ++axis) {
    const std::int64_t size = input.size(axis + 2), step = options.stride[axis];
    const std::int64_t reach =
        options.dilation[axis] * (weight.size(axis + 2) - 1) + 1 - 2 * options.padding[axis];
    const std::int64_t result =
        transposed ? (size - 1) * step + reach + extra[axis] : (size - reach + step) / step;
    require(size >= 1 && result >= 1 && extra[axis] < std::max(step, options.dilation[axis]),
            problem);
    problem.output.push_back(result);
  }
  return problem;
}

Problem Problem::of_linear(const Tensors& operands) {
  const at::Tensor &input = operands.at(0), &weight = operands.at(1), &bias = operands.at(2);
  Problem problem = basics("linear", input, weight, bias);
  require(are_at_least(problem.weight, 1, 2) && input.dim() && input.size(-1) == weight.size(1) &&
              fits(bias, weight.size(0)),
          problem);
  problem.output = problem.input;
  problem.output.back() = weight.size(0);
  return problem;
}

Problem Problem::of_attention(const Tensors& operands, bool causal, std::optional<double> scale) {
  const at::Tensor &query = operands.at(0), &key = operands.at(1), &value = operands.at(2),
                   &mask = operands.at(3);
  Problem problem = basics("scaled_dot_product_attention", query, key, value);
  problem.key = std::exchange(problem.weight, {}), problem.bias = false;
  problem.masked = mask.defined(), problem.causal = causal, problem.scale = scale;
  const std::int64_t rank = query.dim(), outer = std::max<std::int64_t>(rank - 3, 0);
  require(rank >= 2 && are_at_least(problem.key, 1, rank) && value.defined() &&
              value.dim() == rank && key.size(-1) == query.size(-1) &&
              key.sizes().slice(0, rank - 1) == value.sizes().slice(0, rank - 1) &&
              key.sizes().slice(0, outer) == query.sizes().slice(0, outer) &&
              (rank == 2 || query.size(-3) % key.size(-3) == 0) && !(causal && problem.masked),
          problem);
  problem.output = problem.input;
  problem.output.back() = key.size(-2);
  if (mask.defined()) {
    const bool typed = mask.scalar_type() == at::kBool || mask.is_floating_point();
    require(typed && mask.device() == query.device() && mask.dim() >= 2 &&
                at::is_expandable_to(mask.sizes(), problem.output),
            problem);
  }
  problem.output.back() = problem.value_size = value.size(-1);
  return problem;
}

Problem Problem::of_rnn(const Tensors& operands, const RnnOptions& options) {
  constexpr const char* kNames[] = {"lstm", "gru", "rnn", "rnn"};
  constexpr std::int64_t kGates[] = {4, 3, 1, 1};
  const at::Tensor &input = operands.at(0), &h = operands.at(1), &c = operands.at(2);
  Problem problem = basics(kNames[options.cell & 3], input, {}, {});
  for (const at::Tensor& each : operands) basics(problem.op, input, each, {});
  problem.rnn = options, problem.rnn.batch_first = false;
  const bool lstm = options.cell == RnnOptions::kLstm;
  require(input.dim() == 3 && input.size(0) && h.dim() == 3 && c.defined() == lstm &&
              (!lstm || c.dim() == 3) && options.layers >= 1,
          problem);
  const std::int64_t ways = 1 + options.bidirectional, width = h.size(2);
  problem.hidden = (lstm ? c : h).size(2), problem.projection = width < problem.hidden ? width : 0;
  const std::int64_t each = 2 + 2 * options.biases + (problem.projection > 0);
  const std::int64_t gates = kGates[options.cell & 3] * problem.hidden;
  const Sizes states = {options.layers * ways, input.size(1)};
  require(h.sizes().slice(0, 2) == states && (!lstm || c.sizes().slice(0, 2) == states) &&
              width >= 1 && width <= problem.hidden && std::ssize(operands) == 3 + states[0] * each,
          problem);
  for (std::int64_t at = 0; at < states[0] * each; ++at) {
    const std::int64_t role = at % each, features = at < ways * each ? input.size(2) : ways * width;
    const Sizes wanted = role < 2 ? Sizes{gates, role ? width : features}
                         : problem.projection && role == each - 1 ? Sizes{width, problem.hidden}
                                                                  : Sizes{gates};
    require(operands[3 + at].sizes() == wanted, problem);
  }
  problem.output = {input.size(0), input.size(1), ways * width};
  return problem;
}

Problem Problem::of_call(const Json& call, const Tensors& operands) {
  const std::string op = call["op"].text();
  const Json& options = call["options"];
  const at::Tensor &input = operands.at(0), &weight = operands.at(1), &bias = operands.at(2);
  if (op == "linear") return of_linear(operands);
  if (op == "scaled_dot_product_attention") {
    const Json& scale = call["operands"].at(5);
    return of_attention(operands, options.at(0).flag(),
                        scale.is_null() ? std::nullopt : std::optional(scale.number()));
  }
  if (op == "lstm" || op == "gru" || op == "rnn") {
    const auto plain = options["relu"].flag() ? RnnOptions::kRelu : RnnOptions::kTanh;
    const auto cell = op == "lstm" ? RnnOptions::kLstm : op == "gru" ? RnnOptions::kGru : plain;
    return of_rnn(operands, {cell, options["layers"].integer(), options["biases"].flag(),
                             options["bidirectional"].flag()});
  }
  if (op == "max_pool2d" || op == "avg_pool2d" || op == "adaptive_avg_pool2d") {
    return pool_problem(op, input, options);
  }
  if (!op.starts_with("conv")) throw Error("The C++ library has no operation '" + op + "'.");
  return of_conv(
      input, weight, bias,
      {options.at(0).integers(), options.at(1).integers(), options.at(2).integers(),
       options.at(3).integer(), op.starts_with("conv_transpose"), options.at(4).integers()});
}

std::int64_t Problem::rows() const { return c10::multiply_integers(input) / input.back(); }

std::int64_t Problem::bytes_of(const Sizes& sizes) const {
  return c10::multiply_integers(sizes) * std::int64_t(at::elementSize(dtype));
}

Problem Problem::in_2d() const {
  Problem flat = *this;
  flat.op[op.size() - 2] = '2';
  for (Sizes* each : {&flat.input, &flat.weight, &flat.output}) each->insert(each->begin() + 2, 1);
  for (Sizes* each : {&flat.steps.stride, &flat.steps.dilation}) each->insert(each->begin(), 1);
  for (Sizes* each : {&flat.steps.padding, &flat.steps.output_padding}) {
    each->insert(each->begin(), 0);
  }
  return flat;
}

std::string Problem::describe() const {
  const std::string keys = key.empty() ? "" : c10::str(", key ", at::IntArrayRef(key));
  return c10::str(sizeless(), ", input ", at::IntArrayRef(input), keys);
}

std::string Problem::sizeless() const {
  const auto list = [](const char* name, const Sizes& sizes) {
    return sizes.empty() ? "" : c10::str(", ", name, " ", at::IntArrayRef(sizes));
  };
  const auto number = [](const char* name, std::int64_t value, std::int64_t usual = 0) {
    return value == usual ? "" : c10::str(", ", name, " ", value);
  };
  const std::string common = c10::str(op, " ", dtype_name(dtype), " on ", device.type());
  if (is_attention()) {
    return c10::str(common, number("depth", input.back()), number("value size", value_size),
                    masked ? ", masked" : "", causal ? ", causal" : "");
  }
  if (is_rnn()) {
    return c10::str(common, number("features", input.back()), number("hidden", hidden),
                    number("layers", rnn.layers, 1), number("projection", projection),
                    rnn.bidirectional ? ", bidirectional" : "", rnn.biases ? "" : ", no biases",
                    rnn.cell == RnnOptions::kRelu ? ", relu" : "");
  }
  return c10::str(common, list("weight", weight), list("stride", steps.stride),
                  list("padding", steps.padding), list("dilation", steps.dilation),
                  list("output padding", op.starts_with("conv_t") ? steps.output_padding : Sizes()),
                  number("groups", steps.groups, 1), bias ? ", with a bias" : "");
}

double Problem::volume() const {
  const double keys = key.size() < 2 ? 1 : double(std::max<std::int64_t>(key.end()[-2], 1));
  return double(c10::multiply_integers(input)) * keys;
}

std::string dtype_name(at::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

at::ScalarType dtype_named(const std::string& name) {
  const auto& all = c10::getStringToDtypeMap();
  if (!all.contains(name)) throw Error("there is no dtype '" + name + "'");
  return all.at(name);
}

Sizes strides_of(at::IntArrayRef sizes, bool channels_last) {
  Sizes strides(sizes.size());
  std::int64_t step = 1;
  const auto next = [&](std::size_t axis) {
    strides[axis] = step;
    step *= std::max<std::int64_t>(sizes[axis], 1);
  };
  if (channels_last) next(1);
  for (std::size_t axis = sizes.size(); axis-- > 0;) {
    if (!channels_last || axis != 1) next(axis);
  }
  return strides;
}

std::string normalized(std::string name) {
  std::erase_if(name, [](unsigned char letter) { return std::isspace(letter); });
  for (char& letter : name) letter = std::tolower(static_cast<unsigned char>(letter));
  return name;
}

bool belongs(std::string_view name, std::string_view family) {
  if (family.starts_with("cudnn.e")) return name == family;  // one engine configuration
  return name.starts_with(family) && (name.size() == family.size() || name[family.size()] == '.');
}

}  // namespace torchplan

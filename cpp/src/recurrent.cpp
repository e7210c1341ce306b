#include "recurrent.h"

#include "candidates.h"
#include "cudnn.h"

namespace torchplan {
namespace {

constexpr std::int64_t kFewRows = 4;  // up to which our kernel multiplies the input too

Tensors stock_recurrence(const RnnOptions& it, const Tensors& operands) {
  const at::TensorList weights = at::TensorList(operands).slice(3);
  // On a GPU, only a call in training keeps what the backward pass needs.
  const bool trains = at::GradMode::is_enabled();
  const auto call = [&](auto function, auto state) {
    return std::apply([](auto... all) { return Tensors{all...}; },
                      function(operands[0], state, weights, it.biases, it.layers, 0.0, trains,
                               it.bidirectional, false));
  };
  if (it.cell == RnnOptions::kLstm)
    return call(at::_ops::lstm_input::call, at::TensorList(operands).slice(1, 2));
  if (it.cell == RnnOptions::kGru) return call(at::_ops::gru_input::call, operands[1]);
  return call(it.cell == RnnOptions::kRelu ? at::_ops::rnn_relu_input::call
                                           : at::_ops::rnn_tanh_input::call,
              operands[1]);
}

// Takes the input, whether it goes backwards, its weights, the h and c to update, and the output.
using OneWay = void (*)(RnnOptions::Cell, Given, bool, at::TensorList, Given, Given, Given);

Tensors layer_by_layer(const Problem& problem, OneWay one_way, const Tensors& operands) {
  const auto& [cell, layers, biases, bidirectional, _] = problem.rnn;
  const std::int64_t ways = 1 + bidirectional, each = 2 + 2 * biases;
  const auto copy = [](Given it) { return it.clone(at::MemoryFormat::Contiguous); };
  const bool lstm = cell == RnnOptions::kLstm;
  const at::Tensor h = copy(operands[1]), c = lstm ? copy(operands[2]) : h;
  at::Tensor input = operands[0];
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    const at::Tensor output = input.new_empty(problem.output);
    for (std::int64_t way = 0, at = layer * ways; way < ways; ++way, ++at) {
      one_way(cell, input, way, at::TensorList(operands).slice(3 + at * each, each), h[at], c[at],
              output.narrow(2, way * problem.hidden, problem.hidden));
    }
    input = output;
  }
  return lstm ? Tensors{input, h, c} : Tensors{input, h};
}

// The one way around cuDNN and oneDNN without a global flag.
void on_aten_cells(RnnOptions::Cell cell, Given input, bool backwards, at::TensorList w, Given h,
                   Given c, Given output) {
  const at::Tensor none, &input_bias = w.size() > 2 ? w[2] : none,
                         &hidden_bias = w.size() > 2 ? w[3] : none;
  const auto plain = cell == RnnOptions::kGru    ? at::gru_cell
                     : cell == RnnOptions::kRelu ? at::rnn_relu_cell
                                                 : at::rnn_tanh_cell;
  for (std::int64_t step = 0, steps = input.size(0); step < steps; ++step) {
    const std::int64_t at = backwards ? steps - 1 - step : step;
    if (cell == RnnOptions::kLstm) {
      const auto [new_h, new_c] =
          at::lstm_cell(input[at], {h, c}, w[0], w[1], input_bias, hidden_bias);
      h.copy_(new_h), c.copy_(new_c);
    } else {
      h.copy_(plain(input[at], h, w[0], w[1], input_bias, hidden_bias));
    }
    output[at].copy_(h);
  }
}

// RnnOptions::Cell has the order of csrc's Cell.
Index recurrent_floats(RnnOptions::Cell cell, Index steps, Index batch, Index hidden) {
  return kernels().recurrent->workspace_size(Cell(cell), steps, batch, hidden, team().count);
}

void on_our_kernel(RnnOptions::Cell cell, Given input, bool backwards, at::TensorList given,
                   Given h, Given c, Given output) {
  const Index steps = input.size(0), batch = input.size(1), features = input.size(2);
  Tensors kept;
  const float* weights[4] = {};
  for (Given each : given) {
    kept.push_back(relayout(each, false));
    weights[kept.size() - 1] = kept.back().const_data_ptr<float>();
  }
  at::Tensor rows = relayout(input, false).flatten(0, 1);
  if (steps * batch > kFewRows) rows = at::mm(rows, kept[0].t()), weights[0] = nullptr;
  kernels().recurrent->run(
      {Cell(cell), steps, batch, features, h.size(1), nullptr, backwards,
       rows.const_data_ptr<float>(), weights[0], weights[1], weights[2], weights[3],
       h.data_ptr<float>(), c.data_ptr<float>(), output.data_ptr<float>(), output.stride(1)},
      scratch(recurrent_floats(cell, steps, batch, h.size(1))), team());
}

}  // namespace

Solver recurrent_solver(const std::string& name, const Problem& problem) {
  if (const auto algorithm = cudnn::recurrent_solver(name, problem)) return *algorithm;
  const bool by_cudnn = problem.device.is_cuda() && at::globalContext().userEnabledCuDNN();
  const bool by_onednn = problem.device.is_cpu() && at::hasMKLDNN() && problem.op == "lstm" &&
                         !problem.projection && problem.dtype != at::kDouble;
  const std::string library = by_cudnn ? "cudnn" : by_onednn ? "onednn" : "aten.native";
  if (name == kStock || name == library)
    return {[=](const Tensors& it, PackedWeights&) { return stock_recurrence(problem.rnn, it); }};
  if (name != "gemm.cell" && name != "aten.native")
    throw Error("libtorch runs this layer on " + library);
  needs(!problem.projection, "proj_size 0");
  const OneWay one_way = name == "gemm.cell" ? on_our_kernel : on_aten_cells;
  Solver solver{
      [=](const Tensors& it, PackedWeights&) { return layer_by_layer(problem, one_way, it); }};
  if (name == "gemm.cell") {
    needs_native(problem);
    const Index steps = problem.input[0], batch = problem.input[1];
    solver.workspace =
        sizeof(float) * (4 * steps * batch * problem.hidden +
                         recurrent_floats(problem.rnn.cell, steps, batch, problem.hidden));
  }
  return solver;
}

}  // namespace torchplan

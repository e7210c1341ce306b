#include "candidates.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cmath>

#include "attention.h"
#include "cudnn.h"
#include "native_candidates.h"
#include "recurrent.h"
#include "weights.h"

namespace torchplan {
namespace {

at::Tensor dense(Given tensor) { return tensor.defined() ? tensor.contiguous() : tensor; }

c10::IValue optional(Given tensor) {
  return tensor.defined() ? c10::IValue(dense(tensor)) : c10::IValue();
}

// One of libtorch's operators that have no header.
auto boxed(const char* name) {
  const auto handle = c10::Dispatcher::singleton().findSchema({name, ""});
  if (!handle) throw Error(std::string("this libtorch has no ") + name);
  return [handle](torch::jit::Stack stack) {
    handle->callBoxed(stack);
    return std::move(stack[0]).toTensor();
  };
}

at::Tensor stock(const Problem& problem, Given input, Given weight, Given bias) {
  const auto& [stride, padding, dilation, groups, transposed, extra] = problem.steps;
  if (problem.is_linear()) return at::linear(input, weight, bias);
  if (problem.is_conv()) {
    return at::convolution(input, weight, bias, stride, padding, dilation, transposed, extra,
                           groups);
  }
  if (problem.op == "max_pool2d") {
    return at::max_pool2d(input, problem.window, stride, padding, dilation, problem.ceil_mode);
  }
  if (problem.op == "avg_pool2d") {
    return at::avg_pool2d(input, problem.window, stride, padding, problem.ceil_mode,
                          problem.count_padding, problem.divisor);
  }
  return at::adaptive_avg_pool2d(input, at::IntArrayRef(problem.output).slice(2));
}

std::int64_t operand_bytes(const Problem& p) {
  return p.bytes_of(p.input) + p.bytes_of(p.weight) + p.bytes_of(p.output);
}

at::Tensor im2col_group(const Problem& problem, Given x, Given w, Given b) {
  const auto& [stride, padding, dilation, groups, transposed, extra] = problem.steps;
  const Sizes filter = problem.filter();
  const bool flat = problem.rank() == 2;
  if (transposed) {
    return flat ? at::slow_conv_transpose2d(x, w, filter, b, stride, padding, extra, dilation)
                : at::slow_conv_transpose3d(x, w, filter, b, stride, padding, extra, dilation);
  }
  if (all_are(dilation, 1) && (flat || x.is_cpu())) {
    return flat ? at::_slow_conv2d_forward(x, w, filter, b, stride, padding)
                : at::slow_conv3d(x, w, filter, b, stride, padding);
  }
  return flat ? at::slow_conv_dilated2d(x, w, filter, b, stride, padding, dilation)
              : at::slow_conv_dilated3d(x, w, filter, b, stride, padding, dilation);
}

Kernel im2col(const Problem& problem) {
  const auto run = [problem](Given x, Given w, Given b) {
    const std::int64_t groups = problem.steps.groups;
    std::vector<at::Tensor> images = x.chunk(groups, 1), weights = w.chunk(groups), results;
    const auto biases = b.defined() ? b.chunk(groups) : std::vector<at::Tensor>(groups);
    for (std::int64_t g = 0; g < groups; ++g) {
      results.push_back(
          im2col_group(problem, dense(images[g]), dense(weights[g]), dense(biases[g])));
    }
    return groups == 1 ? results[0] : at::cat(results, 1);
  };
  const Sizes& positions = problem.steps.transposed ? problem.input : problem.output;
  const std::int64_t taps = c10::multiply_integers(problem.weight) / problem.weight[0];
  return {.run = run, .workspace = problem.bytes_of(positions) / positions[1] * taps};
}

Kernel onednn_conv(const std::string& name, const Problem& problem) {
  const ConvOptions steps = problem.steps;
  const bool last = name != "onednn.plain";
  needs(problem.device.is_cpu() && at::hasMKLDNN(), "the CPU, and a libtorch with oneDNN");
  needs(problem.dtype != at::kDouble, "a dtype other than float64");
  Kernel kernel{.workspace = operand_bytes(problem)};
  if (name == "onednn.prepacked") {
    needs(!steps.transposed, "a plain convolution");
    kernel.pack = [=, pack = boxed("mkldnn::_reorder_convolution_weight")](Given weight) {
      return pack({dense(weight.detach()), steps.padding, steps.stride, steps.dilation,
                   steps.groups, problem.input});
    };
    kernel.run = [=, run = boxed("mkldnn::_convolution_pointwise")](Given x, Given w, Given b) {
      return run({relayout(x, true), w, optional(b), steps.padding, steps.stride, steps.dilation,
                  steps.groups, "none", c10::List<std::optional<at::Scalar>>(), ""});
    };
    return kernel;
  }
  kernel.run = [=](Given input, Given weight, Given b) {
    const at::Tensor x = relayout(input, last), w = relayout(weight, last);
    if (!steps.transposed) {
      return at::mkldnn_convolution(x, w, dense(b), steps.padding, steps.stride, steps.dilation,
                                    steps.groups);
    }
    return last ? stock(problem, x, w, dense(b))
                : stock(problem, x.to_mkldnn(), w, dense(b)).to_dense();
  };
  return kernel;
}

Kernel cudnn_by_heuristics(const std::string& name, const Problem& problem) {
  needs(problem.device.is_cuda(), "a CUDA device");
  const bool last = name == "cudnn.channels_last", exact = name == "cudnn.deterministic";
  const auto run = [=](Given input, Given weight, Given bias) {
    const auto& [stride, padding, dilation, groups, transposed, extra] = problem.steps;
    const at::Tensor x = relayout(input, last), w = relayout(weight, last);
    const bool tf32 = cudnn::allows_tf32();
    return cudnn::with_bias(
        transposed
            ? at::cudnn_convolution_transpose(x, w, padding, extra, stride, dilation, groups, false,
                                              exact, tf32)
            : at::cudnn_convolution(x, w, padding, stride, dilation, groups, false, exact, tf32),
        bias);
  };
  return {.run = run, .deterministic = exact};
}

Kernel cudnn_by_engine(const cudnn::Engine& engine, const Problem& problem) {
  needs(problem.device.is_cuda(), "a CUDA device");
  const auto plan = std::make_shared<const cudnn::Plan>(problem, engine);
  return {.run = [=](Given x, Given w, Given b) { return cudnn::with_bias(plan->run(x, w), b); },
          .workspace = plan->workspace(),
          .deterministic = plan->deterministic()};
}

std::optional<Kernel> library_conv(const std::string& name, const Problem& problem) {
  const ConvOptions steps = problem.steps;
  const Sizes filter = problem.filter();
  if (name == "aten.im2col") return im2col(problem);
  if (name == "onednn.post_ops") return onednn_conv("onednn.prepacked", problem);  // and a pass
  if (name == "onednn.plain" || name == "onednn.channels_last" || name == "onednn.prepacked") {
    return onednn_conv(name, problem);
  }
  if (name == "cudnn.plain" || name == "cudnn.channels_last" || name == "cudnn.deterministic") {
    return cudnn_by_heuristics(name, problem);
  }
  if (const auto engine = cudnn::Engine::parse(name)) return cudnn_by_engine(*engine, problem);
  if (name == "aten.depthwise") {
    needs(problem.device.is_cuda() && problem.op == "conv2d" && steps.groups == problem.input[1],
          "a CUDA device, and one group for each channel");
    return Kernel{[=](Given x, Given w, Given b) {
      return at::_conv_depthwise2d(dense(x), dense(w), filter, dense(b), steps.stride,
                                   steps.padding, steps.dilation);
    }};
  }
  if (name != "nnpack") return std::nullopt;
  needs_native(problem);
  needs(problem.op == "conv2d" && at::_nnpack_available(), "a 2-D convolution, and NNPACK");
  needs(all_are(steps.stride, 1) && all_are(steps.dilation, 1) && steps.groups == 1,
        "stride, dilation and groups 1");
  needs(std::ranges::max(filter) <= 16 && steps.padding[0] < filter[0] &&
            steps.padding[1] < filter[1],
        "a filter of at most 16x16 that is larger than the padding");
  const auto run = [=](Given x, Given w, Given b) {
    return at::_nnpack_spatial_convolution(dense(x), dense(w), dense(b), steps.padding,
                                           steps.stride);
  };
  const std::int64_t transformed = 4 * 256 * problem.weight[0] * problem.weight[1];
  return Kernel{.run = run, .workspace = transformed + 2 * operand_bytes(problem)};
}

std::optional<Kernel> library_linear(const std::string& name, const Problem& problem) {
  const std::int64_t rows = problem.rows();
  const Sizes output = problem.output;
  const auto matrix = [=](Given x) { return x.reshape({rows, -1}).contiguous(); };
  if (name == "onednn.plain") {
    return Kernel{[=](Given x, Given w, Given b) {
      return at::mkldnn_linear(matrix(x).to_mkldnn(), dense(w), dense(b))
          .to_dense()
          .reshape(output);
    }};
  }
  if (name != "onednn.prepacked" && name != "mkl.prepacked") return std::nullopt;
  const bool mkl = name == "mkl.prepacked";
  const auto pack =
      boxed(mkl ? "mkl::_mkl_reorder_linear_weight" : "mkldnn::_reorder_linear_weight");
  const auto run = boxed(mkl ? "mkl::_mkl_linear" : "mkldnn::_linear_pointwise");
  // MKL reads the original weight only when the number of rows is another one.
  const at::Tensor sizes_only = at::empty({1}, at::kFloat).expand(problem.weight);
  return Kernel{[=](Given x, Given w, Given b) {
                  const c10::List<std::optional<at::Scalar>> none;
                  return (mkl ? run({matrix(x), w, sizes_only, optional(b), rows})
                              : run({matrix(x), w, optional(b), "none", none, ""}))
                      .view(output);
                },
                [=](Given weight) { return pack({dense(weight.detach()), rows}); }};
}

std::optional<Kernel> pooling(const std::string& name, const Problem& problem) {
  if (name == "simd.windows") {
    needs_native(problem);
    needs(!problem.window.empty() || (problem.input[2] % problem.output[2] == 0 &&
                                      problem.input[3] % problem.output[3] == 0),
          "an output that divides the input");
    return Kernel{[=](Given x, Given, Given) { return pool(problem, x); }};
  }
  if (name == "aten.plain" || name == "aten.channels_last") {
    const bool last = name == "aten.channels_last";
    return Kernel{[=](Given x, Given, Given) { return stock(problem, relayout(x, last), {}, {}); }};
  }
  if (name != "onednn") return std::nullopt;
  return Kernel{[=](Given x, Given, Given) {
    // oneDNN's maximum drops a NaN, and makes minus infinity finite.
    const bool unusual = problem.op == "max_pool2d" && !std::isfinite(x.sum().item<double>());
    return unusual ? stock(problem, x, {}, {})
                   : stock(problem, x.contiguous().to_mkldnn(), {}, {}).to_dense();
  }};
}

Kernel prepare(const std::string& name, const Problem&, bool channels_last,
               std::optional<Schedule> = std::nullopt);

Kernel upcast(const std::string& name, Problem problem, bool channels_last) {
  const at::ScalarType narrow = std::exchange(problem.dtype, at::kFloat);
  needs(at::elementSize(narrow) == 2, "float16 or bfloat16");
  const auto wide = [](Given it) { return it.defined() ? it.to(at::kFloat) : it; };
  const Kernel inner = prepare(name, problem, channels_last);
  Kernel kernel = inner;
  kernel.workspace += operand_bytes(problem);
  kernel.run = [=](Given x, Given w, Given b) {
    return inner.run(wide(x), inner.pack ? w : wide(w), wide(b)).to(narrow);
  };
  if (inner.pack) kernel.pack = [=](Given weight) { return inner.pack(wide(weight)); };
  return kernel;
}

Kernel on_one_row(Kernel flat) {
  Kernel kernel = flat;
  kernel.run = [=](Given x, Given w, Given b) {
    return flat.run(x.unsqueeze(2), flat.pack ? w : w.unsqueeze(2), b).squeeze(2);
  };
  if (flat.pack) kernel.pack = [=](Given weight) { return flat.pack(weight.unsqueeze(2)); };
  return kernel;
}

Kernel prepare(const std::string& name, const Problem& problem, bool channels_last,
               std::optional<Schedule> given) {
  if (name == kStock || (name == "aten.blas" && problem.is_linear())) {
    return {.run = [=](Given x, Given w, Given b) { return stock(problem, x, w, b); },
            .workspace = problem.device.is_cpu() ? operand_bytes(problem) : 0,
            .deterministic = problem.device.is_cpu() || at::globalContext().deterministicCuDNN() ||
                             at::globalContext().deterministicAlgorithms()};
  }
  std::optional<Kernel> found;
  if (name.starts_with(kUpcast)) {
    found = upcast(name.substr(kUpcast.size()), problem, channels_last);
  } else if (problem.is_linear() && at::elementSize(problem.dtype) == 2 &&
             recipe_for(name, kernels(), shape_of(problem), false, 0)) {
    found = upcast(name, problem, channels_last);
  } else if (!problem.is_conv() && !problem.is_linear()) {
    found = pooling(name, problem);
  } else if (problem.is_conv() && problem.rank() == 1) {
    found = on_one_row(prepare(name, problem.in_2d(), channels_last, given));
  } else if (const auto ours = native_candidate(name, problem, channels_last, given)) {
    found = ours;
  } else {
    found = problem.is_conv() ? library_conv(name, problem) : library_linear(name, problem);
  }
  if (!found) throw Error("the C++ library has no such candidate");
  return *found;
}

}  // namespace

Solver solver_for(const std::string& name, const Problem& problem, bool channels_last,
                  std::optional<Schedule> timed) {
  if (problem.is_rnn()) return recurrent_solver(name, problem);
  if (problem.is_attention()) return attention_solver(name, problem);
  Kernel kernel = prepare(name, problem, channels_last, timed);
  if (kernel.pack && kernel.packing.empty()) {  // a library's, which may depend on any size
    kernel.packing = name + problem.describe();
    kernel.packed_bytes = problem.bytes_of(problem.weight);
  }
  const auto run = [=, groups = problem.steps.groups](const Tensors& it, PackedWeights& packed) {
    return Tensors{
        relayout(kernel.run(it[0], packed.get(kernel, it[1], groups), it[2]), channels_last)};
  };
  return {run, kernel.workspace, kernel.packed_bytes, kernel.deterministic, kernel.tolerance};
}

std::vector<std::string> candidates_for(const Problem& problem) {
  if (problem.is_rnn()) {
    return {kStock,
            "gemm.cell",
            "onednn",
            "aten.native",
            "cudnn",
            "cudnn.standard",
            "cudnn.persistent",
            "cudnn.persistent_small",
            "cudnn.persistent_compiled"};
  }
  if (problem.is_attention())
    return {kStock, "simd.attention", "aten.flash", "cudnn", "aten.efficient", "aten.math"};
  std::vector<std::string> all = candidate_names(problem.is_linear());
  all.insert(all.begin(), kStock);
  all.insert(all.end(), {"onednn.plain", "onednn.prepacked", "upcast.torch"});
  if (problem.is_linear()) {
    all.insert(all.end(), {"mkl.prepacked", "aten.blas"});
  } else {
    all.insert(all.end(),
               {"cudnn.plain", "cudnn.channels_last", "cudnn.deterministic", "onednn.channels_last",
                "direct.columns", "aten.depthwise", "aten.im2col", "nnpack", "upcast.depthwise",
                "upcast.direct.pixels", "upcast.winograd.f4.large"});
  }
  return all;
}

}  // namespace torchplan

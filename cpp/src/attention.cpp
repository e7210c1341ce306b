#include "attention.h"

#include <cmath>

#include "candidates.h"

namespace torchplan {
namespace {

using Mask = std::optional<at::Tensor>;
using Attend = std::function<at::Tensor(Given query, Given key, Given value, const Mask&)>;

Sizes scores_of(Given query, Given key) {
  Sizes sizes = query.sizes().vec();
  sizes.back() = key.size(-2);
  return sizes;
}

// What is broadcast stays so.
at::Tensor with_dense_features(Given tensor) {
  const bool dense = (tensor.stride(-1) == 1 || tensor.size(-1) == 1) && !tensor.is_neg();
  return dense ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

// Added to the scores, with rows that are aligned as the GPU's kernels need them.
Mask additive(const Mask& given, Given query, Given key) {
  constexpr std::int64_t kAlignment = 16;
  if (!given) return given;
  at::Tensor mask = given->scalar_type() == at::kBool
                        ? at::zeros_like(*given, query.options()).masked_fill_(~*given, -INFINITY)
                        : given->to(query.scalar_type());
  const std::int64_t keys = key.size(-2);
  mask = at::pad(mask.expand(scores_of(mask, key)), {0, -keys & (kAlignment - 1)});
  return mask.contiguous().narrow(-1, 0, keys).expand(scores_of(query, key));
}

template <class Element>
Heads<Element> heads_in(Given tensor) {
  return {static_cast<Element*>(tensor.data_ptr()), tensor.stride(0), tensor.stride(1),
          tensor.stride(2)};
}

AttentionShape attention_shape(const Problem& it) {
  const Sizes &query = it.input, &key = it.key;
  const float scale = float(it.scale.value_or(1 / std::sqrt(double(query[3]))));
  return {query[0], query[1], key[1], query[2], key[2], query[3], it.value_size, scale, it.causal};
}

at::Tensor our_attention(const Problem& problem, Given query, Given key, Given value,
                         const Mask& given) {
  const auto wide = [](Given it) { return with_dense_features(it.to(at::kFloat)); };
  const at::Tensor q = wide(query), k = wide(key), v = wide(value);
  const at::Tensor output = at::empty(problem.output, at::kFloat);
  const AttentionShape shape = attention_shape(problem);
  AttentionOperands operands = {
      heads_in<const float>(q), heads_in<const float>(k), heads_in<const float>(v), {}, {},
      heads_in<float>(output)};
  at::Tensor mask;
  if (given) {
    const bool boolean = given->scalar_type() == at::kBool;
    mask = (boolean ? *given : given->to(at::kFloat)).expand(scores_of(*given, key));
    mask = with_dense_features(mask).expand(scores_of(query, key));
    if (boolean) operands.allowed = heads_in<const bool>(mask);
    if (!boolean) operands.bias = heads_in<const float>(mask);
  }
  operands.workspace = scratch(kernels().attention->workspace_size(shape, team().count));
  kernels().attention->run(shape, operands, team());
  return output.to(problem.dtype);
}

// libtorch's fused kernels, each by its name. A flag would choose for every thread.
Attend fused_attention(const std::string& name, const Problem& problem) {
  const bool causal = problem.causal, on_cpu = problem.device.is_cpu();
  const std::optional<double> scale = problem.scale;
  if (name != "aten.flash" && name != "aten.efficient" && name != "cudnn")
    throw Error("the C++ library has no such candidate");
  needs(!on_cpu || name == "aten.flash", "a CUDA device");
  needs(name != "aten.flash" || problem.value_size == problem.input[3], "values as deep as keys");
  needs(name != "aten.flash" || on_cpu ||
            (!problem.masked && (!causal || problem.input[2] == problem.key[2])),
        "no mask, and as many keys as queries if it is causal");
  return [=](Given query, Given key, Given value, const Mask& given) {
    const auto for_each_head = [&](Given it) {
      const std::int64_t repeats = query.size(1) / it.size(1);
      return with_dense_features(repeats > 1 ? it.repeat_interleave(repeats, 1) : it);
    };
    const at::Tensor q = for_each_head(query), k = for_each_head(key), v = for_each_head(value);
    const Mask mask = additive(given, q, k);
    if (on_cpu) {
      return std::get<0>(
          at::_scaled_dot_product_flash_attention_for_cpu(q, k, v, 0, causal, mask, scale));
    }
    if (name == "aten.flash")
      return std::get<0>(at::_scaled_dot_product_flash_attention(q, k, v, 0, causal, false, scale));
    if (name == "cudnn") {
      return std::get<0>(
          at::_scaled_dot_product_cudnn_attention(q, k, v, mask, false, 0, causal, false, scale));
    }
    return std::get<0>(
        at::_scaled_dot_product_efficient_attention(q, k, v, mask, false, 0, causal, scale));
  };
}

}  // namespace

Solver attention_solver(const std::string& name, const Problem& problem) {
  const std::size_t rank = problem.input.size();
  const bool grouped = rank > 2 && problem.input[rank - 3] != problem.key[rank - 3];
  Solver solver;
  Attend attend;
  if (name == kStock) {
    attend = [=](Given q, Given k, Given v, const Mask& mask) {
      return at::scaled_dot_product_attention(q, k, v, mask, 0, problem.causal, problem.scale,
                                              grouped);
    };
  } else if (name == "aten.math") {
    attend = [=](Given q, Given k, Given v, const Mask& mask) {
      return std::get<0>(at::_scaled_dot_product_attention_math(
          q, k, v, additive(mask, q, k), 0, problem.causal, {}, problem.scale, grouped));
    };
    solver.workspace = std::int64_t(2 * sizeof(float) * problem.volume()) / problem.input.back();
  } else if (needs(rank == 4, "four axes"); name == "simd.attention") {
    needs(problem.device.is_cpu() && problem.dtype != at::kDouble, "the CPU, and no float64");
    attend = std::bind_front(our_attention, problem);
    solver.workspace =
        sizeof(float) * kernels().attention->workspace_size(attention_shape(problem), team().count);
  } else {
    attend = fused_attention(name, problem);
  }
  solver.run = [=](const Tensors& it, PackedWeights&) {
    return Tensors{attend(it[0], it[1], it[2], it[3].defined() ? Mask(it[3]) : std::nullopt)};
  };
  return solver;
}

}  // namespace torchplan

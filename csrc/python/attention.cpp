// Binds the attention kernels.
#include "module.h"
#include "training.h"

namespace torchplan {
namespace {

using Sizes = std::array<Index, 7>;                        // in AttentionShape's order
using Operand = std::pair<Address, std::array<Index, 4>>;  // with the strides of its four axes

AttentionShape shape_of(const Sizes& sizes, float scale = 1, bool causal = false) {
  const auto [batch, heads, key_heads, queries, keys, depth, value_depth] = sizes;
  if (key_heads < 1 || heads % key_heads) throw nb::value_error("the heads do not form groups");
  return {batch, heads, key_heads, queries, keys, depth, value_depth, scale, causal};
}

template <class Element>
Heads<Element> heads_of(const Operand& operand) {
  const auto& [address, strides] = operand;
  present(address);
  return {reinterpret_cast<Element*>(address), strides[0], strides[1], strides[2]};
}

Index workspace_size(const KernelSet& set, const Sizes& sizes, bool trains, int threads) {
  const Index floats = set.attention->workspace_size(shape_of(sizes), threads);
  return std::max(floats,
                  trains * set.attention_training->workspace_size(shape_of(sizes), threads));
}

// With `grads`, which are the query's, the key's and the value's, `output` is its gradient.
void attend(const KernelSet& set, const Sizes& sizes, float scale, bool causal,
            const std::array<Operand, 4>& tensors, const std::optional<Operand>& mask,
            bool mask_is_boolean, const std::optional<Operand>& keep, float dropout_scale,
            const std::vector<Operand>& grads, Address workspace, int threads) {
  const auto& [query, key, value, output] = tensors;
  AttentionOperands operands = {heads_of<const float>(query),
                                heads_of<const float>(key),
                                heads_of<const float>(value),
                                {},
                                {},
                                heads_of<float>(output),
                                floats(workspace)};
  if (mask && mask_is_boolean) operands.allowed = heads_of<const bool>(*mask);
  if (mask && !mask_is_boolean) operands.bias = heads_of<const float>(*mask);
  const AttentionShape shape = shape_of(sizes, scale, causal);
  const AttentionDropout dropout = {keep ? heads_of<const bool>(*keep) : Heads<const bool>{},
                                    dropout_scale};
  if (!grads.empty()) {
    set.attention_training->backward(shape, operands, dropout,
                                     {heads_of<const float>(output), heads_of<float>(grads.at(0)),
                                      heads_of<float>(grads.at(1)), heads_of<float>(grads.at(2))},
                                     team(threads));
  } else if (keep) {
    set.attention_training->forward(shape, operands, dropout, team(threads));
  } else {
    set.attention->run(shape, operands, team(threads));
  }
}

}  // namespace

void bind_attention(nb::module_& module) {
  module.def("attention_workspace_size", workspace_size);
  module.def("attend", attend, arg, arg, arg, arg, arg, maybe, arg, maybe, arg, arg, arg, arg,
             nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace torchplan

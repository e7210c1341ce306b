// The case of selftest.cpp for attention.
#pragma once

#include <memory>

#include "draws.h"

namespace torchplan {
namespace {

// [batch][position][head][feature], as a linear layer writes it.
template <class Float>
Heads<Float> split(Buffer& buffer, Index heads, Index positions, Index width) {
  return {buffer.data(), positions * heads * width, width, heads * width};
}

template <class Element>
Element* row_of(Heads<Element> heads, Index batch, Index head, Index position) {
  return heads.data + batch * heads.batch + head * heads.head + position * heads.position;
}

Exact attended(const AttentionShape& s, const AttentionOperands& o) {
  Exact result(s.batch * s.queries * s.heads * s.value_depth);
  for (Index row = 0; row < s.batch * s.queries * s.heads; ++row) {
    const Index batch = row / s.heads / s.queries, query = row / s.heads % s.queries;
    const Index head = row % s.heads, key_head = head / (s.heads / s.key_heads);
    double* sums = &result[row * s.value_depth];
    double total = 0;
    for (Index key = 0; key < s.keys && !(s.causal && key > query); ++key) {
      if (o.allowed.data && !row_of(o.allowed, batch, head, query)[key]) continue;
      const float *q = row_of(o.query, batch, head, query),
                  *k = row_of(o.key, batch, key_head, key);
      const float* v = row_of(o.value, batch, key_head, key);
      double score = o.bias.data ? row_of(o.bias, batch, head, query)[key] : 0;
      for (Index at = 0; at < s.depth; ++at) score += double(s.scale) * q[at] * k[at];
      const double weight = std::exp(score);
      for (Index at = 0; at < s.value_depth; ++at) sums[at] += weight * v[at];
      total += weight;
    }
    for (Index at = 0; at < s.value_depth && total; ++at) sums[at] /= total;
  }
  return result;
}

double attention(const KernelSet& set) {
  AttentionShape s{};
  s.batch = between(1, 2), s.key_heads = between(1, 2), s.heads = s.key_heads * between(1, 2);
  s.queries = one_of({1, 1, 2, 4, 7, 17, 40, 131}), s.keys = one_of({1, 5, 16, 33, 70, 150});
  s.depth = any_channels(), s.value_depth = any_channels();
  s.scale = 0.5f, s.causal = !between(0, 3);
  const Threads threads = any_threads();

  Buffer query = Buffer::noise(s.batch * s.queries * s.heads * s.depth);
  Buffer key = Buffer::noise(s.batch * s.keys * s.key_heads * s.depth);
  Buffer value = Buffer::noise(s.batch * s.keys * s.key_heads * s.value_depth);
  Buffer output(s.batch * s.queries * s.heads * s.value_depth);
  Buffer workspace(set.attention->workspace_size(s, threads.count));
  AttentionOperands operands = {split<const float>(query, s.heads, s.queries, s.depth),
                                split<const float>(key, s.key_heads, s.keys, s.depth),
                                split<const float>(value, s.key_heads, s.keys, s.value_depth),
                                {},
                                {},
                                split<float>(output, s.heads, s.queries, s.value_depth),
                                workspace.data()};

  // A window about the diagonal, which heads share.
  Buffer bias = Buffer::noise(s.batch * s.queries * s.keys, coin());
  const auto allowed = std::make_unique<bool[]>(bias.size());
  const Index reach = between(0, s.keys), form = between(0, 2);
  for (Index at = 0; at < bias.size(); ++at) {
    allowed[at] = std::abs(at % s.keys - at / s.keys % s.queries) < reach;
    if (!allowed[at]) bias[at] = -kInfinity;
  }
  if (form == 1) operands.allowed = {allowed.get(), s.queries * s.keys, 0, s.keys};
  if (form == 2) operands.bias = {bias.data(), s.queries * s.keys, 0, s.keys};

  set.attention->run(s, operands, threads);
  return workspace.intact() ? error_of(output, attended(s, operands)) : kInfinity;
}

}  // namespace
}  // namespace torchplan

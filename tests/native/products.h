// Cases for selftest.cpp: linear layers, alone and several on one input.
#pragma once

#include <deque>
#include <utility>

#include "draws.h"

namespace torchplan {
namespace {

// With weights that need float32, or that are exact as bfloat16, or only as float16.
struct AnyLinear {
  AnyLinear(const ConvKernel& kernel, Slice& input, Index rows, Index ins, Index outs)
      : epilogue(outs),
        residual(Buffer::noise(rows * outs), outs),
        output(Buffer(rows * outs), outs) {
    const Extent line = {1, rows}, one = {1, 1};
    const ConvShape s = {1, ins, outs, 1, line, line, one, one, {0, 0}, one};
    const float unit = std::exp2(-std::round(std::log2(ins) / 2)), steps = one_of({0, 128, 1024});
    Buffer weights = Buffer::noise(outs * ins);
    for (Index at = 0; at < weights.size(); ++at)
      weights[at] = unit * (steps ? std::round(weights[at] * steps) / steps : weights[at]);
    Filters filters = {weights.data(), ins, 1, 0, 0};
    if (coin()) filters.out_stride = 1, filters.in_stride = outs;

    const bool narrow = steps && kernel.narrow_size;
    packed = Buffer(narrow ? kernel.narrow_size(s) : kernel.packed_size(s));
    if (narrow) is_packed = kernel.pack_narrow(s, filters, packed.data(), any_threads());
    if (!narrow) kernel.pack(s, filters, packed.data(), any_threads());
    stage = {&kernel, s, kernel.schedule(s, Blocking::kShared, 1), {}};
    stage.operands = {input.data(),    true,
                      nullptr,         packed.data(),
                      epilogue.view(), coin() ? residual.data() : nullptr,
                      output.data(),   true,
                      nullptr};
    stage.operands.strides = {input.stride(), residual.stride(), output.stride()};

    for (Index at = 0; at < rows * outs; ++at) {
      const float *row = &input[at / outs * ins],
                  *filter = &weights[at % outs * filters.out_stride];
      double sum = 0;
      for (Index in = 0; in < ins; ++in) sum += double(row[in]) * filter[in * filters.in_stride];
      expected.push_back(epilogue(sum, at % outs, stage.operands.residual ? residual[at] : 0));
    }
  }

  AnyStep epilogue;
  Slice residual, output;
  Buffer packed{0};
  bool is_packed = true;
  ConvStage stage;
  Exact expected;
};

template <class Width>
double products_error(const ConvKernel& kernel, Index rows, Index ins, Width any_width) {
  const Threads threads = any_threads();
  const bool gated = between(0, 2) == 0;
  const Index count = gated ? 2 : between(1, 3), width = any_width();
  Slice input(Buffer::noise(rows * ins), ins);
  std::deque<AnyLinear> layers;
  std::vector<ConvStage> stages;
  Index room = 0;
  while (Index(stages.size()) < count) {
    const ConvStage& it = stages.emplace_back(
        layers.emplace_back(kernel, input, rows, ins, gated ? width : any_width()).stage);
    room = std::max(room, kernel.workspace_size(it.shape, it.schedule, threads.count));
  }
  Buffer workspace(room + one_of({0, 9999}));
  ConvOperands& first = stages[0].operands;
  first.workspace_room = coin() ? workspace.size() : 0;
  if (count == 1) {
    first.workspace = workspace.data();
    kernel.run(stages[0].shape, stages[0].schedule, first, threads);
  } else {
    kernel.run_together(stages.data(), count, gated, workspace.data(), threads);
  }
  for (Index at = 0; gated && at < rows * width; ++at)
    layers[1].expected[at] *= std::exchange(layers[0].expected[at], kNaN);
  double worst = workspace.intact() ? 0 : kInfinity;
  for (AnyLinear& layer : layers) {
    if (!layer.is_packed || !layer.packed.intact()) return kInfinity;
    worst = std::max(worst, error_of(layer.output.dense(), layer.expected));
  }
  return worst;
}

double products(const KernelSet& set) {
  const Index rows = one_of({1, 1, 2, 2, 3, 4, 5, 6, 7, 13, 37, 270});
  return products_error(*set.product, rows, any_channels(),
                        [] { return any_channels() * between(1, 3); });
}

// At and around the sizes from which it pairs rows, and cuts them into blocks and chunks.
double strassen_products(const KernelSet& set) {
  const Index rows = one_of({1, 47, 48, 49, 50, 61, 75, 265});
  const Index ins = rows > 50 ? one_of({192, 200, 224}) : one_of({192, 800});
  return products_error(*set.strassen_product, rows, ins,
                        [] { return one_of({9, 192, 193, 208, 220, 250}); });
}

}  // namespace
}  // namespace torchplan

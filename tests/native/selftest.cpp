// Checks every kernel of every runnable set against a float64 loop, on seeded random shapes.
//
// To add a kernel, write a function that draws one problem and returns its error, and list it in
// kCases.
#include <cstdio>
#include <deque>

#include "attention.h"
#include "draws.h"
#include "products.h"
#include "slices.h"
#include "training.h"

namespace torchplan {
namespace {

enum Ability {
  kNhwcOnly = 0,
  kReadsNchw = 1,
  kWritesNchw = 2,
  kGathers = 4,
  kTransposes = 8,
  kSumsRows = 16
};

Exact convolved(const ConvShape& s, const Exact& image, const Filters& filters, bool transposes) {
  const Index ins = s.in_channels / s.groups, outs = s.out_channels / s.groups;
  Exact sums(s.batch * area(s.output) * s.out_channels);
  const auto accumulate = [&](Index to, Index tap, Index from) {
    for (Index out = 0; out < s.out_channels; ++out) {
      const Index first = out / outs * ins;
      const float* filter =
          filters.data + tap +
          (transposes ? first * filters.in_stride + out % outs * filters.out_stride
                      : out * filters.out_stride);
      for (Index in = 0; in < ins; ++in) {
        sums[to * s.out_channels + out] +=
            image[from * s.in_channels + first + in] * filter[in * filters.in_stride];
      }
    }
  };
  if (transposes) {
    for_each_tap(s, s.input, s.output,
                 [&](Index from, Index tap, Index to) { accumulate(to, tap, from); });
  } else {
    for_each_tap(s, s.output, s.input, accumulate);
  }
  return sums;
}

Schedule any_schedule(const ConvKernel& kernel, const ConvShape& s, int threads) {
  if (between(0, 3)) return {one_of({1, 5, 6, 18, 48, 200}), coin()};
  return kernel.schedule(s, Blocking(between(0, 2)), threads);
}

Exact sums_of_rows(const ConvShape& s, const Exact& image) {
  Exact sums(image.size() / s.output.w);
  for (Index at = 0; at < Index(image.size()); ++at) {
    sums[at / (s.output.w * s.out_channels) * s.out_channels + at % s.out_channels] += image[at];
  }
  return sums;
}

double conv_error(const ConvKernel& kernel, const ConvShape& s, int abilities) {
  const Index ins = s.in_channels / s.groups, outs = s.out_channels / s.groups;
  const Index taps = area(s.filter), pixels = s.batch * area(s.input);
  const Index results = s.batch * area(s.output) * s.out_channels;
  const Threads threads = any_threads();
  const Schedule schedule = any_schedule(kernel, s, threads.count);

  Buffer weights = Buffer::noise(s.out_channels * ins * taps, 1 / std::sqrt(ins * taps));
  Filters filters = {weights.data(), ins * taps, taps, s.filter.w, 1};
  if (abilities & kTransposes) filters.out_stride = taps, filters.in_stride = outs * taps;
  Buffer packed(kernel.packed_size(s)), residual = Buffer::noise(results);
  Buffer workspace(kernel.workspace_size(s, schedule, threads.count) + one_of({0, 0, 9999}));
  kernel.pack(s, filters, packed.data(), threads);

  Buffer input = Buffer::noise(pixels * s.in_channels);
  AnyRecipe recipe(pixels, s.in_channels);
  AnyStep epilogue(s.out_channels);
  const Gather gather = recipe.view();
  ConvOperands operands{};
  operands.gather = abilities & kGathers && coin() ? &gather : nullptr;
  operands.input_channels_last = operands.gather || !(abilities & kReadsNchw) || coin();
  operands.output_channels_last = !(abilities & kWritesNchw) || coin();
  operands.residual = operands.output_channels_last && coin() ? residual.data() : nullptr;

  const Exact image =
      operands.gather ? recipe.exact() : Exact(input.data(), input.data() + pixels * s.in_channels);
  Exact expected = convolved(s, image, filters, abilities & kTransposes);
  for (Index at = 0; at < results; ++at) {
    expected[at] =
        epilogue(expected[at], at % s.out_channels, operands.residual ? residual[at] : 0);
  }
  if (!operands.input_channels_last) {
    input = transposed(input, s.batch, area(s.input), s.in_channels);
  }
  if (!operands.output_channels_last) {
    expected = transposed(expected, s.batch, area(s.output), s.out_channels);
  }

  Slice from(input, s.in_channels, operands.input_channels_last), added(residual, s.out_channels);
  Slice output(Buffer(results), s.out_channels, operands.output_channels_last);
  Buffer row_sums(s.batch * s.output.h * s.out_channels);
  operands.input = from.data(), operands.packed = packed.data();
  operands.epilogue = epilogue.view();
  if (operands.residual) operands.residual = added.data();
  operands.output = output.data(), operands.workspace = workspace.data();
  operands.workspace_room = coin() ? workspace.size() : 0;
  operands.strides = {from.stride(), added.stride(), output.stride()};
  operands.row_sums = abilities & kSumsRows && coin() ? row_sums.data() : nullptr;
  kernel.run(s, schedule, operands, threads);
  if (!packed.intact() || !workspace.intact()) return kInfinity;
  return std::max(error_of(output.dense(), expected),
                  operands.row_sums ? error_of(row_sums, sums_of_rows(s, expected)) : 0);
}

template <const ConvKernel* KernelSet::* Kernel, int Rows = 3>
double winograd(const KernelSet& set) {
  ConvShape s = any_shape(1, any_channels(), any_channels());
  s.filter = coin() ? Extent{Rows, 3} : extent(1, 7), s.stride = s.dilation = {1, 1};
  return conv_error(*(set.*Kernel), with_sizes(s), kReadsNchw | kWritesNchw | kGathers);
}

template <const ConvKernel* KernelSet::* Kernel, int Fewest, int Most, int Stride, int Abilities>
double wide_winograd(const KernelSet& set) {
  ConvShape s = any_shape(1, Most > 5 ? between(1, 32) : any_channels(), any_channels());
  s.filter = extent(Fewest, Most), s.stride = {Stride, Stride}, s.dilation = {1, 1};
  return conv_error(*(set.*Kernel), with_sizes(s), kWritesNchw | Abilities);
}

double strassen(const KernelSet& set) {
  ConvShape s = any_shape(1, 32 * one_of({1, 2, 3, 17}), 32 * between(1, 5));
  const bool gathers = coin();
  s.filter = {1, 1}, s.padding = {0, 0}, s.stride = gathers ? s.filter : s.stride;
  return conv_error(*set.strassen, with_sizes(s), gathers ? kGathers : kNhwcOnly);
}

double direct(const KernelSet& set) {
  const ConvShape s = any_shape(between(1, 3), any_channels(), any_channels());
  return conv_error(*set.direct, with_sizes(s), kWritesNchw);
}

double direct_1x1(const KernelSet& set) {
  ConvShape s = any_shape(between(1, 3), any_channels(), any_channels());
  s.filter = s.stride = {1, 1}, s.padding = {0, 0};
  return conv_error(*set.direct, with_sizes(s), kWritesNchw | kGathers);
}

// The baseline set has portable code for the kernels whose instructions the others may lack.
template <const ConvKernel* KernelSet::* Kernel, bool Extensions::* Needs = nullptr>
double quantized(const KernelSet& given) {
  const KernelSet* const* baseline = runnable_kernel_sets();
  while (baseline[1]) ++baseline;
  auto needs = Needs;  // a constant would draw a warning that it is never null
  const KernelSet& set = !needs || extensions_of(given).*needs ? given : **baseline;
  const Index ins = coin() ? any_channels() : one_of({64, 65, 128, 160, 300});
  if (between(0, 2) == 0) {
    const Index rows = one_of({1, 2, 3, 4, 5, 6, 7, 13, 37, 270});
    return products_error(*(set.*Kernel), rows, ins, [] { return any_channels(); });
  }
  ConvShape s = any_shape(1, ins, any_channels());
  if (coin()) s.filter = {1, 1}, s.padding = coin() ? Extent{0, 0} : s.padding;
  return conv_error(*(set.*Kernel), with_sizes(s), kGathers);
}

// Groups that share a vector.
double direct_narrow(const KernelSet& set) {
  const Index width = one_of({2, 4, 8, 16});
  ConvShape s = any_shape(between(2, 19), width, width);
  if (coin()) return conv_error(*set.direct, with_sizes(s), kWritesNchw);
  s.dilation = {1, 1};
  s = with_sizes(s);
  std::swap(s.input, s.output);
  return conv_error(*set.transposed, s, kTransposes);
}

// Panels of filters that are too large for one pass.
double direct_deep(const KernelSet& set) {
  ConvShape s = any_shape(1, 0, between(3, 70));
  s.batch = 1, s.filter = coin() ? Extent{1, 1} : extent(1, 3), s.stride = s.dilation = {1, 1},
  s.padding = extent(0, 1);
  s.in_channels = caches().second / (between(20, 60) * area(s.filter));
  s.output = {between(1, 3), between(1, 10)};
  s.input = {s.output.h + s.filter.h - 1, s.output.w + s.filter.w - 1 - between(0, s.filter.w - 1)};
  return conv_error(*set.direct, s, kWritesNchw);
}

// The filters that have kernels of their own, on more channels than those take at once.
double depthwise_unrolled(const KernelSet& set) {
  ConvShape s = any_shape(coin() ? any_channels() : between(250, 300), 1, 1);
  const Index taps = one_of({3, 5, 7});
  s.filter = {taps, taps}, s.stride = extent(1, 2), s.padding = extent(0, taps / 2),
  s.dilation = {1, 1};
  return conv_error(*set.depthwise, with_sizes(s), kSumsRows);
}

// One convolution among several in a row, with all that it reads but its input.
struct AnyStage {
  AnyStage(const ConvKernel& kernel, const ConvShape& s)
      : pixels(s.batch * area(s.output)),
        packed(kernel.packed_size(s)),
        epilogue(s.out_channels),
        residual(Buffer::noise(pixels * s.out_channels), s.out_channels),
        output(pixels * s.out_channels) {
    const Index ins = s.in_channels / s.groups, taps = area(s.filter);
    Buffer weights = Buffer::noise(s.out_channels * ins * taps, 1 / std::sqrt(ins * taps));
    kernel.pack(s, {weights.data(), ins * taps, taps, s.filter.w, 1}, packed.data(), {nullptr, 1});
    stage = {&kernel, s, any_schedule(kernel, s, 1), {}};
    stage.operands = {nullptr,         true,
                      nullptr,         packed.data(),
                      epilogue.view(), coin() ? residual.data() : nullptr,
                      output.data(),   true,
                      nullptr};
    stage.operands.strides.residual = residual.stride();
  }

  Index pixels;
  Buffer packed;
  AnyStep epilogue;
  Slice residual;
  Buffer output;
  ConvStage stage;
};

// A shape that reads `input`: 1x1, depthwise, or anything.
ConvShape any_shape_on(Index batch, Index channels, Extent input, bool depthwise) {
  for (;;) {
    ConvShape s = depthwise ? any_shape(channels, 1, 1) : any_shape(1, channels, any_channels());
    s.batch = batch, s.input = input;
    if (const Index taps = depthwise ? one_of({3, 5}) : 1; between(0, 3)) {
      s.filter = {taps, taps}, s.padding = {taps / 2, taps / 2}, s.dilation = {1, 1},
      s.stride = extent(1, depthwise ? 2 : 1);
    }
    bool fits = true;
    for (Index Extent::* axis : {&Extent::h, &Extent::w}) {
      const Index room =
          input.*axis + 2 * s.padding.*axis - s.dilation.*axis * (s.filter.*axis - 1);
      s.output.*axis = (room - 1) / s.stride.*axis + 1, fits &= room > 0;
    }
    if (fits) return s;
  }
}

// It must give the bits of its stages in turn.
double banded(const KernelSet& set) {
  const Index batch = between(1, 3), count = between(2, 3);
  Index channels = any_channels();
  Extent size = {between(1, 30), between(1, 70)};
  Slice input(Buffer::noise(batch * area(size) * channels), channels);
  std::deque<AnyStage> all;
  std::vector<ConvStage> stages;
  Buffer sums(0);
  for (Index at = 0; at < count; ++at) {
    const bool depthwise = coin();
    const ConvShape s = any_shape_on(batch, channels, size, depthwise);
    ConvStage stage = all.emplace_back(depthwise ? *set.depthwise : *set.direct, s).stage;
    stage.operands.input = at ? all[at - 1].output.data() : input.data();
    stage.operands.strides.input = at ? 0 : input.stride();
    sums = Buffer(depthwise * batch * s.output.h * s.out_channels);
    if (depthwise && at == count - 1) stage.operands.row_sums = sums.data();
    Buffer workspace(stage.kernel->workspace_size(s, stage.schedule, 1));
    stage.operands.workspace = workspace.data();
    stage.kernel->run(s, stage.schedule, stage.operands, {nullptr, 1});
    stage.operands.output = stage.operands.workspace = nullptr;
    if (at) stage.operands.input = nullptr;
    stages.push_back(stage), channels = s.out_channels, size = s.output;
  }
  Slice output(Buffer(all.back().output.size()), channels);
  Buffer banded_sums(sums.size());
  ConvOperands& last = stages.back().operands;
  last.output = output.data(), last.strides.output = output.stride();
  if (last.row_sums) last.row_sums = banded_sums.data();
  const Threads threads = any_threads();
  Buffer workspace(set.banded->workspace_size(stages.data(), count, threads.count));
  set.banded->run(stages.data(), count, workspace.data(), threads);
  const auto exact = [](Buffer& values) {
    return Exact(values.data(), values.data() + values.size());
  };
  if (!workspace.intact()) return kInfinity;
  return error_of(output.dense(), exact(all.back().output)) + error_of(banded_sums, exact(sums));
}

// An expansion, a depthwise layer and a projection on a large image are one run, if all are NHWC.
double banded_length(const KernelSet& set) {
  const Extent size = {between(500, 999), between(30, 50)}, one = {1, 1}, none = {0, 0};
  ConvStage stages[] = {
      {set.direct, {1, 16, 96, 1, size, size, one, one, none, one}, {48, false}, {}},
      {set.depthwise, {1, 96, 96, 96, size, size, {3, 3}, one, one, one}, {1, false}, {}},
      {set.direct, {1, 96, 24, 1, size, size, one, one, none, one}, {48, false}, {}}};
  for (ConvStage& stage : stages)
    stage.operands.input_channels_last = stage.operands.output_channels_last = true;
  const bool nhwc = stages[2].operands.output_channels_last = coin();
  return set.banded->length(stages, 3, 2) == (nhwc ? 3 : 2) ? 0 : kInfinity;
}

// The smooth gates far from zero, where torch gives exactly these.
double gates(const KernelSet& set) {
  const float far = float(between(200, 9999)) * std::pow(10.0f, between(0, 34));
  const float inputs[] = {-kInfinity, -far, far, kInfinity, kNaN};
  const float sigmoids[] = {0, 0, 1, 1, kNaN}, silus[] = {kNaN, 0, far, kInfinity, kNaN};
  const Activation kind = coin()   ? Activation::kSilu
                          : coin() ? Activation::kSigmoid
                                   : Activation::kHardsigmoid;
  const std::vector<float> ones(1 + kPointwiseSlack, 1), zeros(1 + kPointwiseSlack);
  const Source source = {inputs, 1};
  const Pointwise step = {ones.data(), zeros.data(), kind, 0, 0};
  float results[5];
  set.gather({&source, 1, &step}, nullptr, results, 5, {nullptr, 1});
  const auto same = [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); };
  return std::equal(results, results + 5, kind == Activation::kSilu ? silus : sigmoids, same)
             ? 0
             : kInfinity;
}

double depthwise(const KernelSet& set) {
  ConvShape s = any_shape(any_channels(), 1, 1);
  s.filter = extent(1, 7);
  return conv_error(*set.depthwise, with_sizes(s), kSumsRows);
}

double transposed_conv(const KernelSet& set) {
  ConvShape s = any_shape(between(1, 3), any_channels(), any_channels());
  s.dilation = {1, 1};
  s = with_sizes(s);
  std::swap(s.input, s.output);  // it is the gradient of that convolution
  return conv_error(*set.transposed, s, kTransposes);
}

double depthwise_transposed(const KernelSet& set) {
  ConvShape s = with_sizes(any_shape(any_channels(), 1, 1));
  std::swap(s.input, s.output);
  // With one channel to a group, either stride of the filters steps to the next group.
  return conv_error(*set.depthwise_transposed, s, kTransposes);
}

// It is infinite unless another number of threads gives the same bits.
double gradient_error(const GradientKernel& kernel, const ConvShape& s, bool reads_nchw) {
  const Index ins = s.in_channels / s.groups, outs = s.out_channels / s.groups;
  const Index taps = area(s.filter), size = s.out_channels * ins * taps;
  Buffer input = Buffer::noise(s.batch * area(s.input) * s.in_channels);
  Buffer grad = Buffer::noise(s.batch * area(s.output) * s.out_channels);
  Exact expected(size);
  for_each_tap(s, s.output, s.input, [&](Index near, Index tap, Index far) {
    for (Index at = 0; at < s.out_channels * ins; ++at) {
      const double factor = grad[near * s.out_channels + at / ins];
      expected[at * taps + tap] +=
          factor * input[far * s.in_channels + at / ins / outs * ins + at % ins];
    }
  });
  const bool input_nhwc = !reads_nchw || coin(), grad_nhwc = !reads_nchw || coin(), nhwc = coin();
  if (!input_nhwc) input = transposed(input, s.batch, area(s.input), s.in_channels);
  if (!grad_nhwc) grad = transposed(grad, s.batch, area(s.output), s.out_channels);
  if (nhwc) expected = transposed(expected, s.out_channels, ins, taps);

  const Schedule schedule = {one_of({1, 5, 24, 128}), coin()};
  Buffer results[2] = {Buffer(size), Buffer(size)};
  for (Buffer& result : results) {
    const Threads threads = any_threads();
    Buffer workspace(kernel.workspace_size(s, schedule, threads.count));
    kernel.run(
        s, schedule,
        {input.data(), grad.data(), input_nhwc, grad_nhwc, result.data(), nhwc, workspace.data()},
        threads);
    if (!workspace.intact()) return kInfinity;
  }
  const bool same = std::equal(results[0].data(), results[0].data() + size, results[1].data());
  return same ? error_of(results[0], expected) : kInfinity;
}

template <const GradientKernel* KernelSet::* Kernel, int Rows = 3>
double winograd_gradient(const KernelSet& set) {
  ConvShape s = any_shape(1, any_channels(), any_channels());
  s.filter = {Rows, 3}, s.stride = s.dilation = {1, 1};
  return gradient_error(*(set.*Kernel), with_sizes(s), true);
}

double direct_gradient(const KernelSet& set) {
  const ConvShape s = any_shape(between(1, 3), any_channels(), any_channels());
  return gradient_error(*set.direct_gradient, with_sizes(s), false);
}

double depthwise_gradient(const KernelSet& set) {
  ConvShape s = any_shape(any_channels(), 1, 1);
  s.filter = extent(1, 9);
  return gradient_error(*set.depthwise_gradient, with_sizes(s), false);
}

// The moments of values far from zero, and the input's gradient. It takes two fused layers.
double batch_norm(const KernelSet& set) {
  const Index pixels = between(3, 3000), channels = any_channels(), size = pixels * channels;
  Buffer input = Buffer::noise(size), grad = Buffer::noise(size), output(size), result(size);
  Buffer moments(2 * channels), grad_moments(2 * channels);
  for (Index at = 0; at < size; ++at) input[at] += 100;
  FusedLayer measure = {1, {pixels, channels}, {pixels, channels}}, normalize = measure;
  measure.statistics = FusedLayer::Statistics::kMoments;
  normalize.has_prologue = true, normalize.low = -kInfinity, normalize.high = kInfinity;
  const Threads threads = any_threads();
  Buffer workspace(set.fused_layer->workspace_size(normalize, true, threads.count));
  FusedOperands first = {{input.data()},  {}, nullptr, input.data(), moments.data(),
                         workspace.data()};
  FusedOperands second = first;
  second.given.moments = moments.data(), second.output = output.data();
  set.fused_layer->forward(measure, first, {}, threads);
  set.fused_layer->forward(normalize, second, {}, threads);
  set.fused_layer->backward(
      normalize, second,
      {{grad.data(), channels}, nullptr, {result.data(), nullptr, grad_moments.data()}}, threads);
  set.fused_layer->backward(
      measure, first, {{result.data(), channels}, grad_moments.data(), {result.data()}}, threads);

  Exact both(2 * channels), levels(channels), slopes(channels), expected(size);
  for (Index at = 0; at < size; ++at) both[at % channels] += input[at] / double(pixels);
  for (Index at = 0, c = 0; at < size; c = ++at % channels) {
    both[channels + c] += std::pow(input[at] - both[c], 2) / pixels;
    levels[c] += grad[at] / double(pixels);
    slopes[c] += grad[at] * double(input[at] - moments[c]) / pixels;
  }
  double worst = workspace.intact() ? error_of(moments, both) : kInfinity;
  for (Index at = 0, c = 0; at < size; c = ++at % channels) {
    const double variance = moments[channels + c], deviation = input[at] - moments[c];
    expected[at] = (grad[at] - levels[c] - deviation * slopes[c] / variance) / std::sqrt(variance);
    worst = std::max(worst, std::abs(variance - both[channels + c]));
  }
  return std::max(worst, error_of(result, expected));
}

double lstm(const KernelSet& set) {
  const Index steps = between(1, 5), batch = between(1, 14), ins = any_channels(),
              n = any_channels();
  Buffer input = Buffer::noise(steps * batch * ins), output(steps * batch * n);
  Buffer from_input = Buffer::noise(4 * n * ins, 0.3), from_state = Buffer::noise(4 * n * n, 0.3);
  Buffer h = Buffer::noise(batch * n), c = Buffer::noise(batch * n);
  Exact expected(h.data(), h.data() + batch * n), memory(c.data(), c.data() + batch * n);
  for (Index at = 0; at < steps * batch * n; ++at) {
    double gates[4] = {}, &kept = memory[at % (batch * n)];
    for (Index gate = 0, row = at / n, unit = at % n; gate < 4; ++gate, unit += n) {
      for (Index k = 0; k < ins; ++k)
        gates[gate] += from_input[unit * ins + k] * input[row * ins + k];
      for (Index k = 0; k < n; ++k) gates[gate] += from_state[unit * n + k] * expected[row * n + k];
    }
    kept = kept / (1 + std::exp(-gates[1])) + std::tanh(gates[2]) / (1 + std::exp(-gates[0]));
    expected.push_back(std::tanh(kept) / (1 + std::exp(-gates[3])));
  }
  const Threads threads = any_threads();
  Buffer workspace(set.recurrent->workspace_size(Cell::kLstm, steps, batch, n, threads.count));
  set.recurrent->run(
      {Cell::kLstm, steps, batch, ins, n, nullptr, false, input.data(), from_input.data(),
       from_state.data(), nullptr, nullptr, h.data(), c.data(), output.data(), n},
      workspace.data(), threads);
  return workspace.intact() ? error_of(output, {expected.begin() + batch * n, expected.end()})
                            : kInfinity;
}

double pool(const KernelSet& set) {
  const Index channels = any_channels();
  const Pooling pooling = {coin(), coin(), one_of({0, 0, 3})};
  ConvShape s = any_shape(1, channels, channels);
  s.padding = {between(0, s.filter.h / 2), between(0, s.filter.w / 2)};
  if (!pooling.maximum) s.dilation = {1, 1};
  s = with_sizes(s);
  const Index pixels = s.batch * area(s.output), size = s.batch * area(s.input) * channels;
  Buffer input = Buffer::noise(size), output(pixels * channels);
  input[between(0, size - 1)] = kNaN;

  Exact expected(pixels * channels, pooling.maximum ? -kInfinity : 0), counts(pixels);
  for_each_tap(s, s.output, s.input, [&](Index to, Index, Index from) {
    ++counts[to];
    for (Index channel = 0; channel < channels; ++channel) {
      double &result = expected[to * channels + channel], x = input[from * channels + channel];
      result = pooling.maximum && !std::isnan(x) ? std::max(result, x) : result + x;
    }
  });
  for (Index at = 0; at < pixels * channels && !pooling.maximum; ++at) {
    const double counted = pooling.count_padding ? area(s.filter) : counts[at / channels];
    expected[at] /= pooling.divisor ? pooling.divisor : counted;
  }
  const Threads threads = any_threads();
  if (coin()) {
    set.pool(s, pooling, input.data(), output.data(), threads);
    return error_of(output, expected);
  }
  Buffer planes = transposed(input, s.batch, area(s.input), channels);
  Buffer workspace(set.pool_planes_workspace_size(s, threads.count));
  set.pool_planes(s, pooling, planes.data(), output.data(), workspace.data(), threads);
  expected = transposed(expected, s.batch, area(s.output), channels);
  return workspace.intact() ? error_of(output, expected) : kInfinity;
}

double gather(const KernelSet& set) {
  const Index pixels = between(1, 700), channels = any_channels();
  AnyRecipe recipe(pixels, channels);
  recipe.first_value() = kNaN;
  Buffer residual = Buffer::noise(pixels * channels);
  Slice added(residual, channels), output(Buffer(pixels * channels), channels);
  Gather view = recipe.view();
  view.strides = {0, added.stride(), output.stride()};
  const bool adds = view.step && coin();
  set.gather(view, adds ? added.data() : nullptr, output.data(), pixels, any_threads());
  return error_of(output.dense(), recipe.exact(adds ? residual.data() : nullptr));
}

double transpose(const KernelSet& set) {
  const Index batch = between(1, 3), rows = between(1, 150), columns = between(1, 150);
  const Index size = batch * rows * columns;
  Buffer input = Buffer::noise(size), output(size);
  set.transpose(input.data(), output.data(), batch, rows, columns, any_threads());
  const Exact values(input.data(), input.data() + size);
  return error_of(output, transposed(values, batch, rows, columns));
}

// It must notice any one element, and nothing past the end.
double checksum(const KernelSet& set) {
  const Index size = between(1, 700);
  Buffer values = Buffer::noise(size + 1);
  const auto sum = [&] { return set.checksum(values.data(), size * sizeof(float)); };
  const std::uint64_t before = sum();
  values[size] += 1;
  const bool steady = sum() == before;
  values[between(0, size - 1)] += 1;
  return steady && sum() != before ? 0 : kInfinity;
}

struct Case {
  const char* name;
  double (*error)(const KernelSet&);
  double tolerance;
};

const Case kCases[] = {
    {"winograd2", winograd<&KernelSet::winograd2>, 1e-5},
    {"winograd4", winograd<&KernelSet::winograd4>, 1e-4},
    {"winograd6", winograd<&KernelSet::winograd6>, 1e-4},
    {"winograd2 1x3", winograd<&KernelSet::winograd2_row, 1>, 1e-5},
    {"winograd2 gradient", winograd_gradient<&KernelSet::winograd2_gradient>, 1e-5},
    {"winograd2 1x3 gradient", winograd_gradient<&KernelSet::winograd2_row_gradient, 1>, 1e-5},
    {"winograd4 1x3", winograd<&KernelSet::winograd4_row, 1>, 1e-4},
    {"winograd4 gradient", winograd_gradient<&KernelSet::winograd4_gradient>, 1e-4},
    {"winograd4 1x3 gradient", winograd_gradient<&KernelSet::winograd4_row_gradient, 1>, 1e-4},
    {"winograd6 1x3", winograd<&KernelSet::winograd6_row, 1>, 1e-4},
    {"winograd6 gradient", winograd_gradient<&KernelSet::winograd6_gradient>, 1e-4},
    {"winograd6 1x3 gradient", winograd_gradient<&KernelSet::winograd6_row_gradient, 1>, 1e-4},
    {"winograd 5x5", wide_winograd<&KernelSet::winograd_five, 4, 5, 1, kReadsNchw | kGathers>,
     1e-4},
    {"winograd stride 2",
     wide_winograd<&KernelSet::winograd_strided, 3, 3, 2, kReadsNchw | kGathers>, 1e-4},
    {"winograd3 stem", wide_winograd<&KernelSet::winograd3_stem, 5, 8, 2, kNhwcOnly>, 1e-4},
    {"winograd5 stem", wide_winograd<&KernelSet::winograd5_stem, 5, 8, 2, kNhwcOnly>, 1e-4},
    {"strassen", strassen, 1e-5},
    {"products", products, 1e-5},
    {"strassen products", strassen_products, 1e-5},
    {"int16", quantized<&KernelSet::int16>, 1e-3},
    {"int16 vnni", quantized<&KernelSet::int16_vnni, &Extensions::vnni>, 1e-3},
    {"bfloat16", quantized<&KernelSet::bfloat16, &Extensions::bfloat16>, 2e-2},
    {"int8", quantized<&KernelSet::int8>, 1e-1},
    {"int8 vnni", quantized<&KernelSet::int8_vnni, &Extensions::vnni>, 1e-1},
    {"weights8", quantized<&KernelSet::weights8>, 5e-2},
    {"weights4", quantized<&KernelSet::weights4>, 4e-1},
    {"direct gradient", direct_gradient, 1e-5},
    {"depthwise gradient", depthwise_gradient, 1e-5},
    {"depthwise transposed", depthwise_transposed, 1e-5},
    {"batch norm", batch_norm, 1e-5},
    {"lstm", lstm, 1e-5},
    {"direct", direct, 1e-5},
    {"direct 1x1", direct_1x1, 1e-5},
    {"direct narrow groups", direct_narrow, 1e-5},
    {"direct deep", direct_deep, 1e-5},
    {"depthwise", depthwise, 1e-5},
    {"depthwise unrolled", depthwise_unrolled, 1e-5},
    {"banded", banded, 0},
    {"banded length", banded_length, 0},
    {"gates", gates, 0},
    {"transposed", transposed_conv, 1e-5},
    {"pool", pool, 1e-6},
    {"gather", gather, 1e-6},
    {"transpose", transpose, 0},
    {"checksum", checksum, 0},
    {"checksum of bytes", checksum_bytes, 0},
    {"thin transpose", thin_transpose, 0},
    {"copy", elementwise<true>, 0},
    {"arithmetic", elementwise<false>, 0},
    {"interleave", interleave, 0},
    {"resize", resize, 1e-6},
    {"layer norm", layer_norm, 1e-6},
    {"pool of slices", pool_slices, 1e-6},
    {"global pool", global_pool, 1e-6},
    {"attention", attention, 2e-6},
};

bool passes(const KernelSet& set, const Case& each) {
  constexpr int kSeeds = 100;
  double worst = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    chance.seed(seed);
    const double error = each.error(set);
    if (!(error <= each.tolerance)) {
      std::printf("%-8s %-24s FAILS with seed %d: error %.1e\n", set.isa, each.name, seed, error);
      return false;
    }
    worst = std::max(worst, error);
  }
  std::printf("%-8s %-24s passes: largest error %.1e\n", set.isa, each.name, worst);
  return true;
}

}  // namespace
}  // namespace torchplan

int main() {
  using namespace torchplan;
  int failures = 0;
  for (const KernelSet* const* set = runnable_kernel_sets(); *set; ++set) {
    for (const Case& each : kCases) failures += !passes(**set, each);
  }
  return failures > 0;
}

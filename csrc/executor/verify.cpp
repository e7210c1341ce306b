#include "verify.h"

#include <numeric>
#include <random>
#include <stdexcept>

#include "../step.h"
#include "catalog.h"

namespace torchplan {
namespace {

constexpr int kSamples = 24;
constexpr Index kMostPixels = 64;  // on a side, beyond which an image shows nothing new
constexpr Index kPeriod = 1021;

// From -1 to 1.
std::vector<float> noise(Index count, unsigned seed) {
  std::minstd_rand chance(seed);
  std::vector<float> values(count);
  for (Index at = 0; at < count; ++at)
    values[at] = at < kPeriod ? float(chance() % 2049) / 1024 - 1 : values[at - kPeriod];
  return values;
}

void require_close(double error, double limit, std::string_view kernel) {
  if (error <= limit) return;
  throw std::runtime_error(
      "the kernel " + std::string(kernel) +
      " gives wrong results on this processor. Set TORCHPLAN_ISA=baseline, and "
      "report what `torchplan selftest` prints");
}

// With fewer windows along each axis, and the same edges.
ConvShape shortened(ConvShape s, bool scatters) {
  s.batch = 1;
  Extent &small = scatters ? s.input : s.output, &large = scatters ? s.output : s.input;
  for (Index Extent::* axis : {&Extent::h, &Extent::w}) {
    const Index fewer = std::min(small.*axis - kMostPixels, (large.*axis - 1) / s.stride.*axis);
    if (fewer > 0) small.*axis -= fewer, large.*axis -= fewer * s.stride.*axis;
  }
  return s;
}

}  // namespace

void verify_convolution(const ConvKernel& kernel, ConvShape s, Schedule schedule, Filters filters,
                        const float* packed, Threads threads) {
  const KernelInfo& info = info_of(&kernel);
  s = shortened(s, info.scatters);
  const std::vector<float> input = noise(s.input.h * s.input.w * s.in_channels, 1);
  std::vector<float> output(s.output.h * s.output.w * s.out_channels);
  constexpr Index kLine = 64;
  std::size_t bytes = sizeof(float) * kernel.workspace_size(s, schedule, threads.count) + kLine;
  const std::unique_ptr<char[]> room(new char[bytes]);
  void* workspace = room.get();
  std::align(kLine, bytes - kLine, workspace, bytes);
  const Step step(s.out_channels, nullptr);
  kernel.run(s, schedule,
             {input.data(), true, nullptr, packed, step.view(), nullptr, output.data(), true,
              static_cast<float*>(workspace)},
             threads);

  // Where along an axis a tap reads for an output, or -1.
  const auto source = [&](Index Extent::* axis, Index at, Index tap) {
    const Index shift = tap * s.dilation.*axis - s.padding.*axis, stride = s.stride.*axis;
    if (info.scatters && (at - shift) % stride) return Index(-1);
    const Index from = info.scatters ? (at - shift) / stride : at * stride + shift;
    return from < s.input.*axis ? from : -1;
  };
  const Index ins = s.in_channels / s.groups, outs = s.out_channels / s.groups;
  const bool exchanged = info.name == "transposed";
  std::minstd_rand chance;
  double error = 0, scale = 0;
  for (int sample = 0; sample < kSamples; ++sample) {
    const Index at = sample ? Index(chance() % output.size()) : Index(output.size()) - 1;
    const Index out = at % s.out_channels, pixel = at / s.out_channels, first = out / outs * ins;
    const float* filter = filters.data + (exchanged ? out % outs : out) * filters.out_stride +
                          (exchanged ? first : 0) * filters.in_stride;
    double sum = 0, squares = 0;
    for (Index tap = 0; tap < s.filter.h * s.filter.w; ++tap) {
      const Index y = source(&Extent::h, pixel / s.output.w, tap / s.filter.w);
      const Index x = source(&Extent::w, pixel % s.output.w, tap % s.filter.w);
      for (Index in = 0; in < ins; ++in) {
        const double weight = filter[in * filters.in_stride + tap * filters.w_stride];
        squares += weight * weight;
        if (y >= 0 && x >= 0)
          sum += weight * input[(y * s.input.w + x) * s.in_channels + first + in];
      }
    }
    if (!std::isfinite(float(squares))) return;
    const double difference = std::abs(output[at] - sum);
    if (std::isfinite(difference)) error = std::max(error, difference);
    scale = std::max(scale, 2 * std::sqrt(squares));  // about the largest output of such a filter
  }
  // Of a pruned layer, the sample may have met no filter that Strassen's rounding errors follow.
  if (scale > 0) require_close(error, info.error * scale, info.name);
}

void verify_attention(const KernelSet& kernels, Threads threads) {
  constexpr Index kKeys = 37, kDepth = 24;
  for (const Index queries : {Index(1), kKeys}) {
    const AttentionShape shape = {1, 1, 1, queries, kKeys, kDepth, kDepth, 1, false};
    const auto query = noise(queries * kDepth, 2), key = noise(kKeys * kDepth, 3),
               value = noise(kKeys * kDepth, 4);
    std::vector<float> output(query.size());
    std::vector<float> workspace(kernels.attention->workspace_size(shape, threads.count));
    kernels.attention->run(shape,
                           {{query.data(), 0, 0, kDepth},
                            {key.data(), 0, 0, kDepth},
                            {value.data(), 0, 0, kDepth},
                            {},
                            {},
                            {output.data(), 0, 0, kDepth},
                            workspace.data()},
                           threads);
    for (Index at = 0; at < queries * kDepth; at += 5) {
      double sum = 0, total = 0;
      for (Index row = 0; row < kKeys * kDepth; row += kDepth) {
        const auto own = query.begin() + at / kDepth * kDepth;
        const double share = std::exp(std::inner_product(own, own + kDepth, &key[row], 0.0));
        sum += share * value[row + at % kDepth], total += share;
      }
      require_close(std::abs(output[at] - sum / total), 1e-3, "for attention");
    }
  }
}

}  // namespace torchplan

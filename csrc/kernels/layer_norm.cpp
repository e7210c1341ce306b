// Layer norm in three passes over a pixel: a rough mean, the moments about it, and the result. The
// second pass also finds what the first lost to rounding, so a mean far from zero does no harm.
#include "bands.h"
#include "kernels.h"
#include "lanes.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

constexpr int kPixels = 4;  // at once, so that their chains of operations overlap

template <class Body>
TORCHPLAN_INLINE void for_each_pixel(Body body) {
  TORCHPLAN_UNROLL
  for (int pixel = 0; pixel < kPixels; ++pixel) body(pixel);
}

// The last pixel stands in for missing ones. All are read before any is written, so the output may
// be the input.
void normalise(const LayerNorm norm, Index first, Pixels<const float> input, Pixels<float> output) {
  const float* from[kPixels];
  float* to[kPixels];
  for_each_pixel([&](int p) {
    const Index pixel = min(first + p, norm.pixels - 1);
    from[p] = input.data + pixel * input.stride, to[p] = output.data + pixel * output.stride;
  });
  const float share = 1.0f / norm.channels;

  Vec rough[kPixels] = {}, rest[kPixels] = {}, squares[kPixels] = {}, scale[kPixels];
  const Index averaged = norm.centres ? norm.channels : 0;
  for_each_vector(averaged, [&](Index at, Index count) __attribute__((always_inline)) {
    for_each_pixel([&](int p) { rough[p] += load_up_to(from[p] + at, count); });
  });
  for_each_pixel([&](int p) {
    rough[p] = splat(total(rough[p])[0] / norm.channels);  // a product might fuse in one pass only
  });
  for_each_vector(norm.channels, [&](Index at, Index count) __attribute__((always_inline)) {
    for_each_pixel([&](int p) {
      const Vec centred = first_lanes(load_up_to(from[p] + at, count) - rough[p], count);
      rest[p] += centred, squares[p] += centred * centred;
    });
  });
  for_each_pixel([&](int p) {
    rest[p] = norm.centres ? total(rest[p]) * share : Vec{};
    const float variance = total(squares[p])[0] * share - rest[p][0] * rest[p][0];
    scale[p] = splat(1 / __builtin_sqrtf((variance < 0 ? 0 : variance) + norm.epsilon));
  });
  for_each_vector(norm.channels, [&](Index at, Index count) __attribute__((always_inline)) {
    const Vec weight = load(norm.weight + at), bias = load(norm.bias + at);
    Vec x[kPixels];
    for_each_pixel([&](int p) { x[p] = load_up_to(from[p] + at, count) - rough[p] - rest[p]; });
    for_each_pixel([&](int p) { store_up_to(to[p] + at, x[p] * scale[p] * weight + bias, count); });
  });
}

}  // namespace

void layer_norm(const LayerNorm& norm, Pixels<const float> input, Pixels<float> output,
                Threads threads) {
  if (!input.stride) input.stride = norm.channels;
  if (!output.stride) output.stride = norm.channels;
  const Index groups = ceil_div(norm.pixels, kPixels);
  for_each_band(threads, groups, 4 * norm.pixels * norm.channels, [&](Range band) {
    for (Index group = band.begin; group < band.end; ++group) {
      normalise(norm, group * kPixels, input, output);
    }
  });
}

}  // namespace torchplan::TORCHPLAN_ISA

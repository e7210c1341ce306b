// Layer norm in three passes over a pixel: a rough mean, the moments about it, and the result. The
// second pass also finds what the first lost to rounding, so a mean far from zero does no harm.
#include "bands.h"
#include "fused_passes.h"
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

// The last pixel stands in for missing ones.
template <class Float>
struct Group {
  Float* at[kPixels];

  TORCHPLAN_INLINE Group(Pixels<Float> all, Index first, Index pixels) {
    for_each_pixel([&](int p) { at[p] = all.data + min(first + p, pixels - 1) * all.stride; });
  }
};

class Normalised {
 public:
  Vec scale[kPixels];

  TORCHPLAN_INLINE Normalised(const LayerNorm& norm, Group<const float> input) : input_(input) {
    const float share = 1.0f / norm.channels;
    const auto& from = input_.at;
    Vec squares[kPixels] = {};
    const Index averaged = norm.centres ? norm.channels : 0;
    for_each_vector(averaged, [&](Index at, Index count) __attribute__((always_inline)) {
      for_each_pixel([&](int p) { rough_[p] += load_up_to(from[p] + at, count); });
    });
    for_each_pixel([&](int p) {
      rough_[p] =
          splat(total(rough_[p])[0] / norm.channels);  // a product might fuse in one pass only
    });
    for_each_vector(norm.channels, [&](Index at, Index count) __attribute__((always_inline)) {
      for_each_pixel([&](int p) {
        const Vec centred = first_lanes(load_up_to(from[p] + at, count) - rough_[p], count);
        rest_[p] += centred, squares[p] += centred * centred;
      });
    });
    for_each_pixel([&](int p) {
      rest_[p] = norm.centres ? total(rest_[p]) * share : Vec{};
      const float variance = total(squares[p])[0] * share - rest_[p][0] * rest_[p][0];
      scale[p] = splat(1 / __builtin_sqrtf((variance < 0 ? 0 : variance) + norm.epsilon));
    });
  }

  TORCHPLAN_INLINE Vec operator()(int pixel, Index at, Index count) const {
    return (load_up_to(input_.at[pixel] + at, count) - rough_[pixel] - rest_[pixel]) * scale[pixel];
  }

 private:
  const Group<const float> input_;
  Vec rough_[kPixels] = {}, rest_[kPixels] = {};
};

// All pixels are read before any is written, so the output may be the input.
void normalise(const LayerNorm norm, Index first, Pixels<const float> input, Pixels<float> output) {
  const Normalised normalised(norm, {input, first, norm.pixels});
  const Group<float> to(output, first, norm.pixels);
  for_each_vector(norm.channels, [&](Index at, Index count) __attribute__((always_inline)) {
    const Vec weight = load(norm.weight + at), bias = load(norm.bias + at);
    Vec x[kPixels];
    for_each_pixel([&](int p) { x[p] = normalised(p, at, count); });
    for_each_pixel([&](int p) { store_up_to(to.at[p] + at, x[p] * weight + bias, count); });
  });
}

}  // namespace

void layer_norm_gradient(const LayerNorm& given, const float* input, Pixels<const float> grad,
                         Pixels<float> sums, float* grad_input) {
  const LayerNorm norm = given;
  const float share = 1.0f / norm.channels;
  __builtin_memset(sums.data, 0, 2 * sums.stride * sizeof(float));
  for (Index first = 0; first < norm.pixels; first += kPixels) {
    const Normalised normalised(norm, {{input, norm.channels}, first, norm.pixels});
    const Group<const float> from(grad, first, norm.pixels);
    const Group<float> to({grad_input, norm.channels}, first, norm.pixels);
    Vec level[kPixels] = {}, slope[kPixels] = {};
    for_each_vector(norm.channels, [&](Index at, Index count) __attribute__((always_inline)) {
      const Vec weight = load(norm.weight + at);
      Vec for_bias = load(sums.data + at), for_weight = load(sums.data + sums.stride + at);
      for_each_pixel([&](int p) {
        const Vec g = load_up_to(from.at[p] + at, count), product = g * normalised(p, at, count);
        level[p] += g * weight, slope[p] += product * weight;
        if (first + p < norm.pixels) for_bias += g, for_weight += product;
      });
      store(sums.data + at, for_bias), store(sums.data + sums.stride + at, for_weight);
    });
    for_each_pixel([&](int p) {
      level[p] = norm.centres ? total(level[p]) * share : Vec{}, slope[p] = total(slope[p]) * share;
    });
    for_each_vector(norm.channels, [&](Index at, Index count) __attribute__((always_inline)) {
      const Vec weight = load(norm.weight + at);
      for_each_pixel([&](int p) {
        const Vec g = load_up_to(from.at[p] + at, count) * weight - level[p];
        store_up_to(to.at[p] + at, (g - normalised(p, at, count) * slope[p]) * normalised.scale[p],
                    count);
      });
    });
  }
}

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

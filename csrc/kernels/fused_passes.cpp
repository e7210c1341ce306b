#include "fused_passes.h"

#include "activations.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

constexpr int kAbreast = 4;
constexpr Index kAheadFloats = 768;

// A vector of channels in some neighbouring pixels of a band.
template <int Count>
struct Patch {
  Index pixel, channel, channels;
  Lanes lanes;

  // No prefetcher follows the order of the patches, so each asks for its share in memory order.
  TORCHPLAN_INLINE void fetch_ahead(Pixels<const float> all) const {
    const Index ahead = (pixel + Count) * all.stride + channel * Count + kAheadFloats;
    const std::uintptr_t first = std::uintptr_t(all.data) + ahead * sizeof(float);
    TORCHPLAN_UNROLL
    for (int at = 0; at < Count * kLanes; at += kLineFloats)
      __builtin_prefetch(reinterpret_cast<const float*>(first) + at);
  }

  TORCHPLAN_INLINE Abreast<Count> read(Pixels<const float> from) const {
    Abreast<Count> x;
    fetch_ahead(from);
    TORCHPLAN_UNROLL
    for (int n = 0; n < Count; ++n)
      x.at[n] = lanes.read(from.data + (pixel + n) * from.stride + channel);
    return x;
  }
  TORCHPLAN_INLINE Abreast<Count> read(const float* from) const { return read({from, channels}); }

  TORCHPLAN_INLINE Abreast<Count> factors(const bool* keep, float scale) const {
    Abreast<Count> x;
    TORCHPLAN_UNROLL
    for (int n = 0; n < Count; ++n)
      x.at[n] = where_kept(keep + (pixel + n) * channels + channel, channels - channel, scale);
    return x;
  }

  TORCHPLAN_INLINE void write(float* to, Abreast<Count> x) const {
    fetch_ahead({to, channels});
    TORCHPLAN_UNROLL
    for (int n = 0; n < Count; ++n) lanes.write(to + (pixel + n) * channels + channel, x.at[n]);
  }

  TORCHPLAN_INLINE void add_up(Pixels<float> sums, Index row, Abreast<Count> x) const {
    TORCHPLAN_UNROLL
    for (int n = 1; n < Count; ++n) x.at[0] += x.at[n];
    float* to = sums.data + row * sums.stride + channel;
    store(to, pixel ? load(to) + x.at[0] : x.at[0]);
  }
};

template <class Body>
TORCHPLAN_INLINE void for_each_patch(Band band, Body body) {
  const auto row = [&](auto count, Index pixel) __attribute__((always_inline)) {
    for (Index c = 0; c < band.channels; c += kLanes)
      body(Patch<count.value>{pixel, c, band.channels, Lanes(band.channels - c)});
  };
  Index pixel = 0;
  for (; pixel + kAbreast <= band.pixels; pixel += kAbreast) row(Constant<kAbreast>{}, pixel);
  for (; pixel < band.pixels; ++pixel) row(Constant<1>{}, pixel);
}

template <class V>
TORCHPLAN_INLINE V sum(V a, V b) {
  return each([](Vec a, Vec b) { return a + b; }, a, b);
}
template <class V>
TORCHPLAN_INLINE V product(V a, V b) {
  return each([](Vec a, Vec b) { return a * b; }, a, b);
}
template <class V>
TORCHPLAN_INLINE V scaled(V a, Vec factor) {
  return each([&](Vec a) { return a * factor; }, a);
}

// Both passes must round it alike, or a clamp could act in one of them alone.
template <class Patch, class V>
TORCHPLAN_INLINE V before_activation(const Prologue& p, bool adds, const Patch& patch, V input) {
  const Vec scale = load(p.scale + patch.channel), shift = load(p.shift + patch.channel);
  const V normalized = each([&](Vec x) { return x * scale + shift; }, input);
  return adds ? sum(normalized, patch.read(p.residual)) : normalized;
}

template <Activation Kind>
void forward_as(const Prologue p, Band band, float* output) {
  const Vec low = splat(p.layer.low), high = splat(p.layer.high);
  const bool adds_last = p.residual.data && p.layer.adds_last,
             adds_first = p.residual.data && !adds_last;
  const float dropout_scale = p.layer.dropout_scale;
  for_each_patch(band, [&](auto patch) __attribute__((always_inline)) {
    auto x = before_activation(p, adds_first, patch, patch.read(p.input));
    x = activate<Kind>(x, low, high);
    if (p.gate) x = scaled(x, patch.lanes.read(p.gate + patch.channel));
    if (p.keep) x = product(x, patch.factors(p.keep, dropout_scale));
    if (adds_last) x = sum(x, patch.read(p.residual));
    patch.write(output, x);
  });
}

template <Activation Kind>
void backward_as(const Prologue p, Band band, const PrologueGradient g) {
  const Vec low = splat(p.layer.low), high = splat(p.layer.high);
  const bool adds_last = p.layer.adds_last, adds_first = p.residual.data && !adds_last;
  const bool passes_all =
      Kind == Activation::kClamp && low[0] == -__builtin_inff() && high[0] == __builtin_inff();
  const float dropout_scale = p.layer.dropout_scale;
  for_each_patch(band, [&](auto patch) __attribute__((always_inline)) {
    auto grad = patch.read(g.grad);
    if (g.grad_residual && adds_last) patch.write(g.grad_residual, grad);
    if (p.keep) grad = product(grad, patch.factors(p.keep, dropout_scale));
    decltype(grad) input = {}, before = {};
    if (p.input.data) before = before_activation(p, adds_first, patch, input = patch.read(p.input));
    if (g.clamped) before = patch.read(g.clamped);
    if (g.for_gate) patch.add_up(band.sums, 2, product(grad, activate<Kind>(before, low, high)));
    if (p.gate) grad = scaled(grad, patch.lanes.read(p.gate + patch.channel));
    if (!passes_all) grad = activation_gradient<Kind>(grad, before, low, high);
    if (g.grad_residual && !adds_last) patch.write(g.grad_residual, grad);
    const Vec centre = load(p.centre + patch.channel);
    patch.add_up(band.sums, 0, grad);
    patch.add_up(band.sums, 1, each([&](Vec g, Vec x) { return g * (x - centre); }, grad, input));
    patch.write(g.grad_input, scaled(grad, load(p.scale + patch.channel)));
  });
}

constexpr int kDifferentiable = int(Activation::kHardsigmoid) + 1;

}  // namespace

void apply_prologue(const Prologue& prologue, Band band, float* output) {
  with_constant<kDifferentiable>(int(prologue.layer.activation) + 1, [&](auto kind) {
    forward_as<Activation(kind.value - 1)>(prologue, band, output);
  });
}

void prologue_gradient(const Prologue& prologue, Band band, const PrologueGradient& gradient) {
  with_constant<kDifferentiable>(int(prologue.layer.activation) + 1, [&](auto kind) {
    backward_as<Activation(kind.value - 1)>(prologue, band, gradient);
  });
}

// Chan's update, a few pixels at a time, so that a large mean costs no accuracy.
void take_moments(const float* input, Band band) {
  constexpr Index kBlock = 16;
  const auto [pixels, channels, sums] = band;
  __builtin_memset(sums.data, 0, 2 * sums.stride * sizeof(float));
  for (Index before = 0; before < pixels; before += kBlock, input += kBlock * channels) {
    const Index size = min(kBlock, pixels - before);
    const float share = float(size) / (before + size), each = 1.0f / size;
    for (Index c = 0; c < channels; c += kLanes) {
      const Lanes lanes(channels - c);
      const Vec first = lanes.read(input + c);
      Patch<kBlock>{0, c, channels, lanes}.fetch_ahead({input, channels});
      Vec sum = {}, squares = {};
#pragma GCC unroll 5
      for (Index at = 1; at < size; ++at) {
        const Vec deviation = lanes.read(input + at * channels + c) - first;
        sum += deviation, squares += deviation * deviation;
      }
      float *mean = sums.data + c, *spread = mean + sums.stride;
      const Vec so_far = load(mean), shift = (first - so_far) + sum * each;
      squares += shift * shift * (share * before) - sum * sum * each;
      store(mean, so_far + shift * share), store(spread, load(spread) + squares);
    }
  }
}

void total_gradient(Pixels<const float> grad, ThroughStatistics more, Band band, float* total) {
  for_each_patch(band, [&](auto patch) __attribute__((always_inline)) {
    auto x = patch.read(grad);
    if (more.level) {
      const Vec level = load(more.level + patch.channel);
      x = each([&](Vec x) { return x + level; }, x);
    }
    if (more.slope) {
      const Vec slope = load(more.slope + patch.channel);
      const Vec centre = patch.lanes.read(more.centre + patch.channel);
      x = each([&](Vec x, Vec y) { return x + slope * (y - centre); }, x, patch.read(more.output));
    }
    patch.add_up(band.sums, 0, x);
    if (total) patch.write(total, x);
  });
}

}  // namespace torchplan::TORCHPLAN_ISA

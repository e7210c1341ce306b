// Activation functions on vectors. Each keeps a NaN, and is within 2e-7 of max(|x|, 1).
#pragma once

#include "../simd/vec.h"

namespace torchplan::TORCHPLAN_ISA {

// Vectors that take each step side by side. The functions below are long chains of steps that wait
// for each other, and a processor does not look far enough ahead to start on the next vector.
template <int Count>
struct Abreast {
  Vec at[Count];
};

// `V` below is a Vec or an Abreast. This takes one step on either.
template <class Step, class... Others>
TORCHPLAN_INLINE Vec each(Step step, Vec x, Others... others) {
  return step(x, others...);
}
template <class Step, int Count, class... Others>
TORCHPLAN_INLINE Abreast<Count> each(Step step, Abreast<Count> x, Others... others) {
  TORCHPLAN_UNROLL
  for (int n = 0; n < Count; ++n) x.at[n] = step(x.at[n], others.at[n]...);
  return x;
}

template <class V, int Terms>
TORCHPLAN_INLINE V polynomial(V x, const float (&lowest_first)[Terms]) {
  V sum = each([&](Vec) { return splat(lowest_first[Terms - 1]); }, x);
  TORCHPLAN_UNROLL
  for (int term = Terms - 2; term >= 0; --term) {
    sum = each([&](Vec sum, Vec x) { return sum * x + lowest_first[term]; }, sum, x);
  }
  return sum;
}

// A minimax fit to 2^x on [-1/2, 1/2].
constexpr float kPowerFit[] = {
    1, 0.6931469775f, 0.2402224192f, 0.0555073383f, 0.0096715235f, 0.0013264733f};

// 2^x. Unless it is `Bounded` to [-126, 0], x may be anything.
template <bool Bounded = false, class V>
TORCHPLAN_INLINE V power_of_two(V x) {
#if defined(__AVX512F__)
  // The fraction of an infinity is NaN, which scaling by that infinity ignores.
  const V whole = each([](Vec x) -> Vec { return _mm512_maskz_roundscale_ps(kAllLanes, x, 0); }, x);
  const V fraction = each([](Vec x, Vec whole) { return x - whole; }, x, whole);
  return each(
      [](Vec fit, Vec whole) -> Vec { return _mm512_maskz_scalef_ps(kAllLanes, fit, whole); },
      polynomial(fraction, kPowerFit), whole);
#else
  // Adding it leaves the nearest integer in the low bits, biased as an exponent. 128 is infinity's.
  constexpr float kRounder = (3 << 22) + 127;
  typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));
  if (!Bounded) x = each([](Vec x) { return at_most(at_least(x, splat(-126)), splat(128)); }, x);
  const V rounded = each([](Vec x) { return x + kRounder; }, x);
  const V fraction = each([](Vec x, Vec rounded) { return x - (rounded - kRounder); }, x, rounded);
  return each([](Vec fit, Vec rounded) { return fit * (Vec)((Bits)rounded << 23); },
              polynomial(fraction, kPowerFit), rounded);
#endif
}

// x / (1 + e^-y)
template <class V>
TORCHPLAN_INLINE V gated(V x, V y) {
  const V power = power_of_two(each([](Vec y) { return y * -1.44269504f; }, y));
  return each([](Vec x, Vec power) { return x / (1 + power); }, x, power);
}

TORCHPLAN_INLINE Vec magnitude(Vec x) { return (Vec)((IntVec)x & 0x7fffffff); }

// Phi(-|x|), by a fit to its logarithm that keeps falling up to 13.
template <class V>
TORCHPLAN_INLINE V normal_tail(V x) {
  constexpr float kFit[] = {-1,
                            -1.1511338f,
                            -0.458971014f,
                            -0.0531561473f,
                            0.00792236694f,
                            -0.000722889666f,
                            2.7981482e-05f};
  const V bounded = each([](Vec x) { return at_most(magnitude(x), splat(13)); }, x);
  return power_of_two<true>(polynomial(bounded, kFit));
}

// x Phi(x) = max(x, 0) - |x| Phi(-|x|)
template <class V>
TORCHPLAN_INLINE V gelu(V x) {
  return each([](Vec x, Vec tail) { return at_least(x, Vec{}) - magnitude(x) * tail; }, x,
              normal_tail(x));
}

TORCHPLAN_INLINE Vec hard_sigmoid(Vec x) {
  return at_most(at_least(x * (1.0f / 6) + 0.5f, Vec{}), splat(1));
}

// To the nearest number that lacks so many of the last bits, and in a tie to the even one.
template <int Dropped>
TORCHPLAN_INLINE Vec shortened(Vec x) {
  typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));
  const Bits half = ((Bits)x >> Dropped & 1) + ((1u << (Dropped - 1)) - 1);
  return x == x ? (Vec)(((Bits)x + half) >> Dropped << Dropped) : x;
}

// float16's denormal numbers are as far apart as floats are at 0.5.
TORCHPLAN_INLINE Vec nearest_half(Vec x) {
  const Vec size = magnitude(x);
  const Vec usual = size >= 65520.0f ? splat(__builtin_inff()) : shortened<13>(size);
  return (Vec)((IntVec)(size < 0x1p-14f ? size + 0.5f - 0.5f : usual) | ((IntVec)x ^ (IntVec)size));
}

template <Activation Kind, class V>
TORCHPLAN_INLINE V activate(V x, Vec low, Vec high) {
  switch (Kind) {
    case Activation::kClamp:
      return each([&](Vec x) { return at_most(at_least(x, low), high); }, x);
    case Activation::kLeakyRelu:
      return each([&](Vec x) { return x > 0 ? x : x * low; }, x);
    case Activation::kHardswish:
      return each([](Vec x) { return x * hard_sigmoid(x); }, x);
    case Activation::kSilu:
      return gated(x, x);
    case Activation::kGelu:
      return gelu(x);
    case Activation::kSigmoid:
      return gated(each([](Vec) { return splat(1); }, x), x);
    case Activation::kHardsigmoid:
      return each([](Vec x) { return hard_sigmoid(x); }, x);
    case Activation::kBfloat:
      return each([](Vec x) { return shortened<16>(x); }, x);
    case Activation::kHalf:
      return each([](Vec x) { return nearest_half(x); }, x);
    case Activation::kGeluTanh:
      break;
  }
  return gated(x, each([](Vec x) { return x * (1.59576912f + 0.0713548163f * x * x); }, x));
}

// `grad` times the slope at x. At a kink it is torch's.
template <Activation Kind, class V>
TORCHPLAN_INLINE V activation_gradient(V grad, V x, Vec low, Vec high) {
  const auto with = [&](auto step, auto... more)
                        __attribute__((always_inline)) { return each(step, grad, x, more...); };
  switch (Kind) {
    case Activation::kLeakyRelu:
      return with([&](Vec g, Vec x) { return x > 0 ? g : g * low; });
    case Activation::kHardswish:
      return with([](Vec g, Vec x) { return x <= -3 ? Vec{} : x >= 3 ? g : g * (x / 3 + 0.5f); });
    case Activation::kHardsigmoid:
      return with([](Vec g, Vec x) { return magnitude(x) < 3 ? g * (1.0f / 6) : Vec{}; });
    case Activation::kSigmoid:
      return with([](Vec g, Vec, Vec s) { return g * s * (1 - s); },
                  activate<Activation::kSigmoid>(x, low, high));
    case Activation::kSilu:
      return with([](Vec g, Vec x, Vec s) { return g * s * (1 + x * (1 - s)); },
                  activate<Activation::kSigmoid>(x, low, high));
    case Activation::kGelu:
      return with([](Vec g, Vec x, Vec tail,
                     Vec bell) { return g * ((x > 0 ? 1 - tail : tail) + x * bell * 0.39894228f); },
                  normal_tail(x),
                  power_of_two<true>(
                      each([](Vec x) { return at_least(x * x * -0.72134752f, splat(-100)); }, x)));
    case Activation::kGeluTanh:
      return with(
          [](Vec g, Vec x, Vec s) {
            return g * s * (1 + x * (1 - s) * (1.59576912f + 0.214064449f * x * x));
          },
          activate<Activation::kSigmoid>(
              each([](Vec x) { return x * (1.59576912f + 0.0713548163f * x * x); }, x), low, high));
    default:
      return with([&](Vec g, Vec x) { return x <= low ? Vec{} : x >= high ? Vec{} : g; });
  }
}

// Dropout's factors for up to a vector of elements.
TORCHPLAN_INLINE Vec where_kept(const bool* keep, Index count, float scale) {
  return load_flags(keep, count) == 0 ? Vec{} : splat(scale);
}

}  // namespace torchplan::TORCHPLAN_ISA

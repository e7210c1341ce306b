// The narrow formats of inputs and weights, and how floats are rounded to them.
//
// A pixel's channels, or those of one tap of a filter, are cut into blocks. Each block has a scale
// of its own, so an outlier costs only its neighbours their digits. The scale also keeps the 2-norm
// of what one sum takes in below a limit. By Cauchy-Schwarz no sum can then overflow, for any
// input.
//
// A group is a vector of words. Word j has the channels j, j + kLanes and so on as its fields.
#pragma once

#include "../simd/dot.h"
#include "loops.h"

namespace torchplan::TORCHPLAN_ISA {

typedef std::int32_t Word __attribute__((may_alias));

// On a block before it is rounded. Zero stands for none.
struct Limits {
  float element = 0;
  float norm = 0;  // of the fields that two by two make one sum
  float pair = 0;  // on the sum of two such fields
};

// On Zen 3, this is 5% faster than adding each product at once.
template <auto Multiply, class Sum, int Count>
TORCHPLAN_INLINE void add_products(Sum (&sums)[Count], const IntVec (&weights)[Count],
                                   IntVec inputs) {
  constexpr int kAbreast = Count < 2 ? 1 : 2;
  TORCHPLAN_UNROLL
  for (int first = 0; first < Count; first += kAbreast) {
    Sum products[kAbreast];
    TORCHPLAN_UNROLL
    for (int v = 0; v < kAbreast; ++v) products[v] = Multiply(weights[first + v], inputs);
    TORCHPLAN_UNROLL
    for (int v = 0; v < kAbreast; ++v) add_now(sums[first + v], products[v]);
  }
}

// A format has:
//
//   kFields, kBlock      channels in a word of inputs, and in a block
//   kInputs, kWeights    limits. With none, the fields are bfloat16
//   kBias                added to each word of weights, to make its fields unsigned
//   kShared              words of weights that are stored in one, with narrower fields
//   Sum, add(sums, weights, inputs), total(sum)
struct Int16 {
  static constexpr int kFields = 2, kBlock = 256, kBias = 0, kShared = 1;
  // Rounding adds at most 8 to the norm, and 46,340 squared fits in 31 bits.
  static constexpr Limits kInputs = {32767, 46300}, kWeights = kInputs;
  using Sum = IntVec;

  template <int Count>
  static TORCHPLAN_INLINE void add(Sum (&sums)[Count], const IntVec (&weights)[Count],
                                   IntVec inputs) {
    add_products<short_products>(sums, weights, inputs);
  }
  static TORCHPLAN_INLINE Vec total(Sum sum) { return __builtin_convertvector(sum, Vec); }
};

struct Int16Vnni : Int16 {
  template <int Count>
  static TORCHPLAN_INLINE void add(Sum (&sums)[Count], const IntVec (&weights)[Count],
                                   IntVec inputs) {
    TORCHPLAN_UNROLL
    for (int v = 0; v < Count; ++v) add_short_products_vnni(sums[v], weights[v], inputs);
  }
};

// Inputs of 16 bits, which are as good as exact beside these weights.
template <int Width>
struct Weights : Int16 {
  static constexpr int kBlock = 64, kShared = 16 / Width;
  static constexpr Limits kInputs = {32767}, kWeights = {(1 << (Width - 1)) - 0.51f};
};

// Without VNNI, widening each product would make bytes no faster than Int16. So a block's sums stay
// in 16 bits, 32 products in each. Rounding adds at most 2.83 to a norm, and 181 squared fits.
struct Int8 : Int16 {
  static constexpr int kFields = 4, kBlock = 64, kBias = 0x80808080;
  static constexpr Limits kInputs = {127, 178, 126.9f}, kWeights = {127, 178};
  using Sum = WrappingShorts;

  template <int Count>
  static TORCHPLAN_INLINE void add(Sum (&sums)[Count], const IntVec (&weights)[Count],
                                   IntVec inputs) {
    add_products<byte_products>(sums, weights, inputs);
  }
  static TORCHPLAN_INLINE Vec total(Sum sum) {
    return __builtin_convertvector(short_products((IntVec)sum, IntVec{} + 0x10001), Vec);
  }
};

struct Int8Vnni : Int16Vnni {
  static constexpr int kFields = 4, kBlock = 64, kBias = 0x80808080;
  static constexpr Limits kInputs = {127}, kWeights = kInputs;

  template <int Count>
  static TORCHPLAN_INLINE void add(Sum (&sums)[Count], const IntVec (&weights)[Count],
                                   IntVec inputs) {
    TORCHPLAN_UNROLL
    for (int v = 0; v < Count; ++v) add_byte_products_vnni(sums[v], weights[v], inputs);
  }
};

struct Bfloat16 {
  static constexpr int kFields = 2, kBlock = 1024, kBias = 0, kShared = 1;
  static constexpr Limits kInputs = {}, kWeights = {};
  using Sum = Vec;

  template <int Count>
  static TORCHPLAN_INLINE void add(Sum (&sums)[Count], const IntVec (&weights)[Count],
                                   IntVec inputs) {
    TORCHPLAN_UNROLL
    for (int v = 0; v < Count; ++v) add_bfloat_products(sums[v], weights[v], inputs);
  }
  static TORCHPLAN_INLINE Vec total(Sum sum) { return sum; }
};

// What one unit of a block's integers stands for. It is NaN if a number is not finite.
template <class Format, const Limits& Most>
TORCHPLAN_INLINE float scale_of(const float* from, Index groups) {
  constexpr int kPairs = Format::kFields / 2;
  const auto larger = [](IntVec a, IntVec b) { return a > b ? a : b; };
  const auto size = [](Vec x) { return (IntVec)x & 0x7fffffff; };  // NaN is the largest
  IntVec elements = {}, pairs = {};
  Vec squares[kPairs] = {};
  for (Index group = 0; group < groups; ++group) {
    TORCHPLAN_UNROLL
    for (int pair = 0; pair < kPairs; ++pair, from += 2 * kLanes) {
      const Vec a = load(from), b = load(from + kLanes);
      elements = larger(elements, larger(size(a), size(b)));
      if constexpr (Most.pair > 0) pairs = larger(pairs, size(a + b));
      if constexpr (Most.norm > 0) squares[pair] += a * a + b * b;
    }
  }
  const float largest = ((Vec)across_lanes(elements, larger))[0];
  if (__builtin_expect(!(largest > 0x1p-50f && largest < 0x1p50f), false)) {
    // The squares are out of range. No limit is passed even if all numbers are the largest.
    constexpr float kSafe = Most.norm > 0 ? Most.norm / 16 : Most.element;
    if (largest == 0) return 0;
    return (largest < 0x1p-110f ? 0x1p-110f : largest) / kSafe + (largest - largest);
  }
  IntVec scale = (IntVec)splat(largest * (1 / Most.element));
  if constexpr (Most.pair > 0)
    scale = larger(scale, across_lanes((IntVec)((Vec)pairs * (1 / Most.pair)), larger));
  if constexpr (Most.norm > 0) {
    IntVec most = {};
    for (const Vec& each : squares)
      most = larger(most, (IntVec)across_lanes(each, [](Vec a, Vec b) { return a + b; }));
    scale = larger(scale, (IntVec)splat(__builtin_sqrtf(((Vec)most)[0]) * (1 / Most.norm)));
  }
  return ((Vec)scale)[0];
}

// Calls take(words) for each group of a block, and gives the scale.
template <class Format, const Limits& Most, class Take>
TORCHPLAN_INLINE float quantize(const float* from, Index groups, Take take) {
  constexpr int kWidth = 32 / Format::kFields;
  float scale = 1;
  if constexpr (Most.element > 0) scale = scale_of<Format, Most>(from, groups);
  const Vec factor = splat(scale > 0 ? 1 / scale : 0);
  for (Index group = 0; group < groups; ++group) {
    Bits words = {};
    TORCHPLAN_UNROLL
    for (int at = 0; at < Format::kFields; ++at, from += kLanes) {
      const Vec x = load(from);
      Bits rounded = (Bits)(x * factor + 0x1.8p23f);  // whose last places are the integer
      if constexpr (Most.element == 0)
        rounded = x == x ? ((Bits)x + 0x7fff + ((Bits)x >> 16 & 1)) >> 16 : Bits{} + 0x7fc0;
      words |= (at + 1 < Format::kFields ? rounded & ((1 << kWidth) - 1) : rounded) << at * kWidth;
    }
    take((IntVec)words);
  }
  return scale;
}

}  // namespace torchplan::TORCHPLAN_ISA

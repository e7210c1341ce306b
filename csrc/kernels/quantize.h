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
  float norm = 0;      // of the channels that go into one sum
  bool pairs = false;  // `element` also bounds the sum of two neighbouring fields
};

using Columns = IntVec[kTileVecs];

// On Zen 3, this is 5% faster than adding each product at once.
template <auto Multiply, class Sum>
TORCHPLAN_INLINE void add_products(Sum* sums, const Columns& weights, IntVec inputs) {
  TORCHPLAN_UNROLL
  for (int v = 0; v < kTileVecs; v += 2) {
    const Sum first = Multiply(weights[v], inputs), second = Multiply(weights[v + 1], inputs);
    add_now(sums[v], first), add_now(sums[v + 1], second);
  }
}

template <auto Add, class Sum>
TORCHPLAN_INLINE void add_each(Sum* sums, const Columns& weights, IntVec inputs) {
  TORCHPLAN_UNROLL
  for (int v = 0; v < kTileVecs; ++v) Add(sums[v], weights[v], inputs);
}

// The other formats say how they differ from this one. Its sums are exact, and so are those of the
// two that follow: all three give the same bits.
struct Int16 {
  static constexpr int kFields = 2, kBlock = 128;  // channels in a word of inputs, and in a block
  // Rounding adds at most 6 to a norm, and 46,340 squared fits in 31 bits. An input plus a weight
  // fits in 16. With no limits, the fields are bfloat16.
  static constexpr Limits kInputs = {21000, 46300}, kWeights = {11700, 46300};
  static constexpr int kBias = 0;    // added to each word of weights, to make its fields unsigned
  static constexpr int kShared = 1;  // words of weights that are stored in one, in fewer bits
  static constexpr int kRows = kTileRows, kWords = 1;  // of a tile, and in one call of `add`
  using Sum = Bits;

  static TORCHPLAN_INLINE void add(Sum* sums, const Columns* weights, const IntVec* inputs) {
    add_products<short_products>(sums, *weights, *inputs);
  }
  // What a group adds to every sum that it is in, besides its products. The sums start from minus
  // that. With kWords above 1, weights have an excess too.
  static TORCHPLAN_INLINE Sum excess(IntVec) { return Sum{}; }
  static TORCHPLAN_INLINE Vec total(Sum sum) { return __builtin_convertvector((IntVec)sum, Vec); }
};

struct Int16Vnni : Int16 {
  static TORCHPLAN_INLINE void add(Sum* sums, const Columns* weights, const IntVec* inputs) {
    add_each<add_short_products_vnni>(sums, *weights, *inputs);
  }
};

// x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1. It takes as many instructions, but only one
// in four multiplies, so on Zen 3 additions no longer keep the multipliers waiting: 186 Gop/s for
// 164. See Winograd, "A New Algorithm for Inner Product", 1968.
struct Int16Crossed : Int16 {
  static constexpr int kRows = 4, kWords = 2;

  static TORCHPLAN_INLINE void add(Sum* sums, const Columns* weights, const IntVec* inputs) {
    const auto crossed = [&](int v, int word) {
      return (IntVec)((WrappingShorts)inputs[word] + (WrappingShorts)weights[1 - word][v]);
    };
    TORCHPLAN_UNROLL
    for (int v = 0; v < kTileVecs; v += 2) {
      const IntVec a = crossed(v, 0), b = crossed(v, 1), c = crossed(v + 1, 0),
                   d = crossed(v + 1, 1);
      const Sum first = short_products(a, b), second = short_products(c, d);
      add_now(sums[v], first), add_now(sums[v + 1], second);
    }
  }
  static TORCHPLAN_INLINE Sum excess(IntVec group) {
    constexpr std::make_integer_sequence<int, kLanes> lanes;
    const IntVec partners = (IntVec)alternate<1, 1>((Vec)group, Vec{}, lanes);
    return short_products(group, partners);
  }
};

// The inputs are as good as exact beside these weights.
template <int Width>
struct Weights : Int16 {
  static constexpr int kBlock = 64, kShared = 16 / Width;
  static constexpr Limits kInputs = {32767}, kWeights = {(1 << (Width - 1)) - 0.51f};
};

// Without VNNI, widening each product would make bytes no faster than Int16. So a block's sums stay
// in 16 bits, 32 products in each. Rounding adds at most 2.83 to a norm, and 181 squared fits.
struct Int8 : Int16 {
  static constexpr int kFields = 4, kBlock = 64, kBias = 0x80808080;
  static constexpr Limits kInputs = {126.9f, 178, true}, kWeights = {127, 178};
  using Sum = WrappingShorts;

  static TORCHPLAN_INLINE void add(Sum* sums, const Columns* weights, const IntVec* inputs) {
    add_products<byte_products>(sums, *weights, *inputs);
  }
  static TORCHPLAN_INLINE Sum excess(IntVec group) {
    return byte_products(IntVec{} + kBias, group);
  }
  static TORCHPLAN_INLINE Vec total(Sum sum) {
    return Int16::total(short_products((IntVec)sum, IntVec{} + 0x10001));
  }
};

struct Int8Vnni : Int16 {
  static constexpr int kFields = 4, kBlock = 128, kBias = 0x80808080;
  static constexpr Limits kInputs = {127}, kWeights = kInputs;

  static TORCHPLAN_INLINE void add(Sum* sums, const Columns* weights, const IntVec* inputs) {
    add_each<add_byte_products_vnni>(sums, *weights, *inputs);
  }
  static TORCHPLAN_INLINE Sum excess(IntVec group) {
    Sum sum = {};
    add_byte_products_vnni(sum, IntVec{} + kBias, group);
    return sum;
  }
};

struct Bfloat16 : Int16 {
  static constexpr int kBlock = 1024;
  static constexpr Limits kInputs = {}, kWeights = {};
  using Sum = Vec;

  static TORCHPLAN_INLINE void add(Sum* sums, const Columns* weights, const IntVec* inputs) {
    add_each<add_bfloat_products>(sums, *weights, *inputs);
  }
  static TORCHPLAN_INLINE Sum excess(IntVec) { return Sum{}; }
  static TORCHPLAN_INLINE Vec total(Sum sum) { return sum; }
};

TORCHPLAN_INLINE IntVec size_of(Vec x) { return (IntVec)x & 0x7fffffff; }  // NaN is the largest
TORCHPLAN_INLINE IntVec larger(IntVec a, IntVec b) { return a > b ? a : b; }

// For numbers whose squares are out of range. No limit is passed even if all are the largest.
__attribute__((noinline)) inline float cautious_scale(const float* from, Index floats,
                                                      Limits most) {
  IntVec sizes = {};
  for (Index at = 0; at < floats; at += kLanes) sizes = larger(sizes, size_of(load(from + at)));
  const float largest = ((Vec)across_lanes(sizes, larger))[0];
  const float limit = most.norm > 0 ? most.norm / 12 : most.element;
  if (largest == 0) return 0;
  return (largest < 0x1p-110f ? 0x1p-110f : largest) / limit + (largest - largest);
}

// What one unit of a block's integers stands for. It is NaN if a number is not finite.
template <class Format, const Limits& Most>
TORCHPLAN_INLINE float scale_of(const float* from, Index groups) {
  if constexpr (Most.element == 0) return 1;
  constexpr int kPairs = Format::kFields / 2, kHalf = kLanes / 2;
  IntVec sizes = {};
  Vec squares[kPairs] = {};
  for (Index at = 0; at < groups * kPairs; at += kPairs) {
    TORCHPLAN_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const float* first = from + (at + pair) * 2 * kLanes;
      const Vec a = load(first), b = load(first + kLanes);
      const IntVec each = larger(size_of(a), size_of(b));
      sizes = larger(sizes, Most.pairs ? larger(each, size_of(a + b)) : each);
      squares[pair] = squares[pair] + a * a + b * b;
    }
  }
  // The scale's square is the largest of these lanes.
  Vec bounds = (Vec)sizes * (1 / Most.element);
  bounds *= bounds;
  if constexpr (Most.norm > 0) {
    constexpr std::make_integer_sequence<int, kLanes> lanes;
    const Vec first = squares[0], last = squares[kPairs - 1];
    const Vec halves =
        alternate<kHalf, 0>(first, last, lanes) + alternate<kHalf, kHalf>(first, last, lanes);
    const Vec sums = across_lanes<kHalf / 2>(halves, [](Vec a, Vec b) { return a + b; });
    bounds = (Vec)larger((IntVec)bounds, size_of(sums * (1 / (Most.norm * Most.norm))));
  }
  const float square = ((Vec)across_lanes((IntVec)bounds, larger))[0];
  if (__builtin_expect(square > 0x1p-100f && square < 0x1p90f, true))
    return __builtin_sqrtf(square);
  return cautious_scale(from, groups * Format::kFields * kLanes, Most);
}

// Calls take(words) for each group of a block, and gives minus their excess.
template <class Format, class Take>
TORCHPLAN_INLINE Word quantize(const float* from, Index groups, float scale, Take take) {
  using Sum = typename Format::Sum;
  constexpr int kWidth = 32 / Format::kFields;
  const Vec factor = splat(scale > 0 ? 1 / scale : 0);
  Sum excess = {};
  for (Index group = 0; group < groups; ++group) {
    Bits words = {};
    TORCHPLAN_UNROLL
    for (int at = 0; at < Format::kFields; ++at, from += kLanes) {
      const Vec x = load(from);
      Bits rounded = (Bits)(x * factor + 0x1.8p23f);  // whose last places are the integer
      if constexpr (Format::kInputs.element == 0)
        rounded = x == x ? ((Bits)x + 0x7fff + ((Bits)x >> 16 & 1)) >> 16 : Bits{} + 0x7fc0;
      words |= (at + 1 < Format::kFields ? rounded & ((1 << kWidth) - 1) : rounded) << at * kWidth;
    }
    excess -= Format::excess((IntVec)words);
    take((IntVec)words);
  }
  return ((IntVec)across_lanes(excess, [](Sum a, Sum b) { return a + b; }))[0];
}

}  // namespace torchplan::TORCHPLAN_ISA

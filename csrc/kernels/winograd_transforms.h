// The one-dimensional transforms of Winograd's F(M, R), derived from its interpolation points.
//
// The points are 0, pairs +p and -p, and infinity, in that order. With P(x) the product of
// x^2 - p^2 over all pairs, the input transform's row for a point q holds the coefficients of
// x P(x) / (x - q); the filter transform evaluates the filter at q, scaled by that polynomial's
// value there; and the output transform sums powers of q. The two rows of a pair share their even
// and odd halves. See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016.
#pragma once

#include "loops.h"

namespace torchplan::TORCHPLAN_ISA {

// Every power and product of these is exact in float32. Pairs close to reciprocal keep the
// transforms' entries near one, and so the rounding error small.
template <int Pairs>
inline constexpr double kPoints[Pairs] = {};
template <>
inline constexpr double kPoints<1>[] = {1};
template <>
inline constexpr double kPoints<2>[] = {0.625, 1.5};
template <>
inline constexpr double kPoints<3>[] = {0.5, 1, 2};

// Inputs lie kStride apart, and make kSide points. The filter makes kFilters, and its last serves
// all the points from there on.
template <int M, int R = 3>
struct Transforms {
  static constexpr int kOutputs = M, kTaps = R, kStride = 1, kSide = M + R - 1, kFilters = kSide;
  static constexpr int kPairs = kSide / 2 - 1;

  // A polynomial in x^2, lowest power first.
  struct Even {
    double at[kPairs + 1] = {1};
  };

  // P(x), leaving out the pair `without`.
  static constexpr Even product(int without) {
    Even result;
    for (int pair = 0; pair < kPairs; ++pair) {
      if (pair == without) continue;
      const double square = kPoints<kPairs>[pair] * kPoints<kPairs>[pair];
      for (int j = kPairs; j >= 0; --j) {
        result.at[j] = (j ? result.at[j - 1] : 0) - square * result.at[j];
      }
    }
    return result;
  }

  struct Tables {
    float whole[kPairs + 1], partial[kPairs][kPairs], power[kPairs][kSide];
    float zero_scale, scale[kPairs];
  };

  static constexpr Tables kTables = [] {
    Tables tables = {};
    for (int j = 0; j <= kPairs; ++j) tables.whole[j] = product(-1).at[j];
    tables.zero_scale = 1 / product(-1).at[0];
    for (int pair = 0; pair < kPairs; ++pair) {
      const double p = kPoints<kPairs>[pair];
      double value = 0, power = 1;
      for (int j = kPairs - 1; j >= 0; --j) {
        tables.partial[pair][j] = product(pair).at[j];
        value = value * p * p + product(pair).at[j];
      }
      tables.scale[pair] = 1 / (2 * p * p * value);
      for (int j = 0; j < kSide; ++j, power *= p) tables.power[pair][j] = power;
    }
    return tables;
  }();

  // A monic polynomial's coefficients times every other element of d.
  template <int Terms>
  static TORCHPLAN_INLINE Vec dot(const float (&coefficients)[Terms], const Vec* d) {
    Vec sum = d[2 * (Terms - 1)];
    TORCHPLAN_UNROLL
    for (int j = 0; j < Terms - 1; ++j) sum += coefficients[j] * d[2 * j];
    return sum;
  }

  static TORCHPLAN_INLINE void input(const Vec (&d)[kSide], Vec (&v)[kSide]) {
    v[0] = dot(kTables.whole, d);
    TORCHPLAN_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const Vec even = dot(kTables.partial[pair], d + 2), odd = dot(kTables.partial[pair], d + 1);
      v[2 * pair + 1] = even + kTables.power[pair][1] * odd;
      v[2 * pair + 2] = even - kTables.power[pair][1] * odd;
    }
    v[kSide - 1] = dot(kTables.whole, d + 1);
  }

  static TORCHPLAN_INLINE void filter(const Vec (&g)[R], Vec (&u)[kSide]) {
    u[0] = kTables.zero_scale * g[0];
    TORCHPLAN_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      Vec even = g[0], odd = kTables.power[pair][1] * g[1];
      TORCHPLAN_UNROLL
      for (int j = 2; j < R; ++j) (j % 2 ? odd : even) += kTables.power[pair][j] * g[j];
      u[2 * pair + 1] = kTables.scale[pair] * (even + odd);
      u[2 * pair + 2] = kTables.scale[pair] * (even - odd);
    }
    u[kSide - 1] = g[R - 1];
  }

  static TORCHPLAN_INLINE void output(const Vec (&m)[kSide], Vec (&y)[M]) {
    TORCHPLAN_UNROLL
    for (int j = 0; j < M; ++j) {
      // Adding to minus zero changes nothing, so the compiler drops it.
      y[j] = j == 0 ? m[0] : j == M - 1 ? m[kSide - 1] : -Vec{};
      TORCHPLAN_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        const Vec plus = m[2 * pair + 1], minus = m[2 * pair + 2];
        y[j] += kTables.power[pair][j] * (j % 2 ? plus - minus : plus + minus);
      }
    }
  }

  // The transposes of `output` and `filter`, for the gradient of three taps.
  static TORCHPLAN_INLINE void spread(const Vec (&y)[M], Vec (&m)[kSide]) {
    m[0] = y[0];
    TORCHPLAN_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      Vec halves[2] = {y[0], -Vec{}};
      TORCHPLAN_UNROLL
      for (int j = 1; j < M; ++j) halves[j % 2] += kTables.power[pair][j] * y[j];
      m[2 * pair + 1] = halves[0] + halves[1];
      m[2 * pair + 2] = halves[0] - halves[1];
    }
    m[kSide - 1] = y[M - 1];
  }

  static TORCHPLAN_INLINE void collect(const Vec (&u)[kSide], Vec (&g)[3]) {
    g[0] = kTables.zero_scale * u[0], g[1] = -Vec{}, g[2] = u[kSide - 1];
    TORCHPLAN_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const Vec sum = u[2 * pair + 1] + u[2 * pair + 2], gap = u[2 * pair + 1] - u[2 * pair + 2];
      g[0] += kTables.scale[pair] * sum;
      g[1] += (kTables.scale[pair] * kTables.power[pair][1]) * gap;
      g[2] += (kTables.scale[pair] * kTables.power[pair][2]) * sum;
    }
  }
};

// F(1, 1), for an axis along which the filter has one tap.
template <>
struct Transforms<1> {
  static constexpr int kOutputs = 1, kTaps = 1, kStride = 1, kSide = 1, kFilters = 1;
  static TORCHPLAN_INLINE void input(const Vec (&d)[1], Vec (&v)[1]) { v[0] = d[0]; }
  static TORCHPLAN_INLINE void filter(const Vec (&g)[1], Vec (&u)[1]) { u[0] = g[0]; }
  static TORCHPLAN_INLINE void output(const Vec (&m)[1], Vec (&y)[1]) { y[0] = m[0]; }
  static TORCHPLAN_INLINE void spread(const Vec (&y)[1], Vec (&m)[1]) { m[0] = y[0]; }
  static TORCHPLAN_INLINE void collect(const Vec (&u)[1], Vec (&g)[1]) { g[0] = u[0]; }
};

// The lengths that a 1-D transform takes and gives.
template <int In, int Out>
constexpr Extent lengths_of(void (*)(const Vec (&)[In], Vec (&)[Out])) {
  return {In, Out};
}

// Applies one 1-D transform down the columns of a tile, then another along its rows. It reads with
// get(row, column) and writes with put(row, column, value).
template <auto Down, auto Across, class Get, class Put>
TORCHPLAN_INLINE void transform_tile(Get get, Put put) {
  constexpr int kRowsIn = lengths_of(Down).h, kRowsOut = lengths_of(Down).w;
  constexpr int kColumnsIn = lengths_of(Across).h, kColumnsOut = lengths_of(Across).w;
  Vec half[kRowsOut][kColumnsIn];
  TORCHPLAN_UNROLL
  for (int column = 0; column < kColumnsIn; ++column) {
    Vec before[kRowsIn], after[kRowsOut];
    TORCHPLAN_UNROLL
    for (int row = 0; row < kRowsIn; ++row) before[row] = get(row, column);
    Down(before, after);
    TORCHPLAN_UNROLL
    for (int row = 0; row < kRowsOut; ++row) half[row][column] = after[row];
  }
  TORCHPLAN_UNROLL
  for (int row = 0; row < kRowsOut; ++row) {
    Vec after[kColumnsOut];
    Across(half[row], after);
    TORCHPLAN_UNROLL
    for (int column = 0; column < kColumnsOut; ++column) put(row, column, after[column]);
  }
}

}  // namespace torchplan::TORCHPLAN_ISA

// Moving floats between lanes.
#pragma once

#include "loops.h"

namespace torchplan::TORCHPLAN_ISA {

constexpr std::make_integer_sequence<int, kLanes> kEveryLane;

// Lane l of the result is the l-th `Choice` among the lanes of a and then b.
template <int... Choice>
TORCHPLAN_INLINE Vec choose(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Choice...);
#else
  return __builtin_shuffle(a, b, IntVec{Choice...});
#endif
}

// Lane l of the result is lane l ^ `flip` of x.
template <int... Lane>
TORCHPLAN_INLINE Vec flipped(Vec x, int flip, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return Vec{x[Lane ^ flip]...};
#else
  return __builtin_shuffle(x, IntVec{Lane...} ^ flip);
#endif
}

// The sums of neighbouring lanes, of a and then of b.
template <int... Lane>
TORCHPLAN_INLINE Vec pair_sums(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
  return choose<(2 * Lane)...>(a, b) + choose<(2 * Lane + 1)...>(a, b);
}

// The sum of the lanes, in every lane.
template <int Run = kLanes / 2, int... Lane>
TORCHPLAN_INLINE Vec total(Vec x, std::integer_sequence<int, Lane...> lanes) {
  x += choose<(Lane ^ Run)...>(x, x);
  if constexpr (Run > 1) x = total<Run / 2>(x, lanes);
  return x;
}
TORCHPLAN_INLINE Vec total(Vec x) { return total(x, kEveryLane); }

// The same for the largest.
template <int Run = kLanes / 2>
TORCHPLAN_INLINE Vec largest(Vec x) {
  x = at_least(x, flipped(x, Run, kEveryLane));
  if constexpr (Run > 1) x = largest<Run / 2>(x);
  return x;
}

// `x` in the first `count` lanes, and zero in the others.
template <int... Lane>
TORCHPLAN_INLINE Vec first_lanes(Vec x, Index count, std::integer_sequence<int, Lane...>) {
  return count >= kLanes ? x : IntVec{Lane...} < int(count) ? x : Vec{};
}
TORCHPLAN_INLINE Vec first_lanes(Vec x, Index count) { return first_lanes(x, count, kEveryLane); }

// A matrix of `Rows` rows that fills N vectors, which are transposed as a whole.
template <int N, int Rows>
class Thin {
 public:
  Vec vectors[N];

  // Calls take(index, vector) for each vector of the transposed matrix.
  template <int Target = 0, class Take>
  TORCHPLAN_INLINE void transpose(Take take) const {
    take(Target, collect<Target, 1>(vectors[0], kEveryLane));
    if constexpr (Target + 1 < N) transpose<Target + 1>(take);
  }

 private:
  // Merges the lanes that vector `Source` has for vector `Target` into those found so far.
  template <int Target, int Source, int... Lane>
  TORCHPLAN_INLINE Vec collect(Vec found, std::integer_sequence<int, Lane...> lanes) const {
    found = choose<choice(Target * kLanes + Lane, Source)...>(found, vectors[Source]);
    if constexpr (Source + 1 < N) found = collect<Target, Source + 1>(found, lanes);
    return found;
  }

  static constexpr int choice(int to, int source) {
    const int from = to % Rows * (N * kLanes / Rows) + to / Rows;
    if (from / kLanes == source) return kLanes + from % kLanes;
    return source == 1 && from < kLanes ? from : to % kLanes;
  }
};

// Up to this many rows or columns, Thin beats a square that is mostly empty.
constexpr int kMostThin = 4;

// to[at * N + row] = rows[row][at]. The length is at least a vector's, and the last one overlaps.
template <int N>
TORCHPLAN_INLINE void weave(const float* const (&rows)[N], float* to, Index length) {
  for (Index next = 0; next < length; next += kLanes) {
    const Index at = min(next, length - kLanes);
    Thin<N, N> thin;
    TORCHPLAN_UNROLL
    for (int row = 0; row < N; ++row) thin.vectors[row] = load(rows[row] + at);
    thin.transpose([&](int v, Vec woven) { store(to + at * N + v * kLanes, woven); });
  }
}

// The reverse, into rows that lie `stride` apart.
template <int N>
TORCHPLAN_INLINE void unweave(const float* from, float* to, Index stride, Index length) {
  for (Index next = 0; next < length; next += kLanes) {
    const Index at = min(next, length - kLanes);
    Thin<N, kLanes> thin;
    TORCHPLAN_UNROLL
    for (int v = 0; v < N; ++v) thin.vectors[v] = load(from + at * N + v * kLanes);
    thin.transpose([&](int row, Vec values) { store(to + row * stride + at, values); });
  }
}

// Calls body(Constant<count>{}) for a count from 2 to kMostThin, and says whether it was one.
template <class Body>
TORCHPLAN_INLINE bool if_thin(Index count, Body body) {
  if (count < 2 || count > kMostThin) return false;
  with_constant<kMostThin - 1>(count - 1,
                               [&](auto less) { body(Constant<decltype(less)::value + 1>{}); });
  return true;
}

}  // namespace torchplan::TORCHPLAN_ISA

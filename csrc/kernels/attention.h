// What the parts of attention share: the mask, and the softmax that runs along with the keys.
//
// A query keeps its highest score so far, and sums of weights and of weighted values that are
// relative to it. A higher score scales them down (Milakov and Gimelshein, 2018).
#pragma once

#include "activations.h"
#include "gemm.h"

namespace torchplan::TORCHPLAN_ISA {

constexpr float kHidden = -__builtin_inff();  // as a bias or a score
// The highest score starts finite, so that a hidden key weighs nothing even if it is alone.
constexpr float kLowestScore = -__FLT_MAX__;

// e^x for x <= 0, as in power_of_two. At 2^-100 it drops to zero, so that neither it nor its
// products are denormal. That is free: the exponent's bias is 100, and the fit has the other 27.
template <class V>
TORCHPLAN_INLINE V weight_of(V x) {
  constexpr float kBias = 100, kRest = 0x1p27, kRounder = (3 << 22) + kBias;
  constexpr float kFit[] = {kRest * kPowerFit[0], kRest * kPowerFit[1], kRest * kPowerFit[2],
                            kRest * kPowerFit[3], kRest * kPowerFit[4], kRest * kPowerFit[5]};
  typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));
  x = each([](Vec x) { return at_least(x * 1.44269504f, splat(-kBias)); }, x);
  const V rounded = each([](Vec x) { return x + kRounder; }, x);
  const V fraction = each([](Vec x, Vec rounded) { return x - (rounded - kRounder); }, x, rounded);
  return each([](Vec fit, Vec rounded) { return fit * (Vec)((Bits)rounded << 23); },
              polynomial(fraction, kFit), rounded);
}

// What turns sums into means. A query that saw no key gives zeros.
TORCHPLAN_INLINE Vec share_of(Vec sum) { return sum == 0 ? Vec{} : 1 / sum; }

// May be empty, with a size below zero.
constexpr Range overlap(Range a, Range b) { return {max(a.begin, b.begin), min(a.end, b.end)}; }

template <class Element>
TORCHPLAN_INLINE Pixels<Element> rows_of(Heads<Element> heads, Index batch, Index head,
                                         Index first = 0) {
  return {heads.data + batch * heads.batch + head * heads.head + first * heads.position,
          heads.position};
}

// What the mask and causality leave to a panel of queries.
struct Sight {
  Range seen;   // no key outside it counts for any of them
  Range clear;  // all of them see these keys, with no bias
  bool faint;   // one has nothing but biases near the lowest float, which then do count
};

// The mask of one call. It is scanned once, however many heads, sequences or queries share it. The
// sights lie at the start of the workspace.
class Mask {
 public:
  static Index workspace_size(const AttentionShape&);
  Mask(const AttentionShape&, const AttentionOperands&, Threads);

  Sight sight(Index batch, Index head, Index panel) const;
  // Whether some keys within the sight can be left out all the same.
  bool empties(Index batch, Index head, Range queries, Range keys, const Sight&) const;

  // Calls body(biases), where biases(query, key, count) gives up to a vector of them along the
  // keys. Causality is no part of them, and there is no call without a mask.
  template <class Body>
  TORCHPLAN_INLINE void with_biases(Index batch, Index head, Body body) const {
    const auto call = [&](auto rows) __attribute__((always_inline)) {
      body([rows](Index query, Index key, Index count) __attribute__((always_inline)) {
        return load_biases(rows.data + query * rows.stride + key, count);
      });
    };
    if (allowed_.data) call(rows_of(allowed_, batch, head));
    if (bias_.data) call(rows_of(bias_, batch, head));
  }

 private:
  using Flag = unsigned char;  // a bool, of which there are no vectors

  static TORCHPLAN_INLINE Vec load_biases(const float* from, Index count) {
    return load_up_to(from, count);
  }
  static TORCHPLAN_INLINE Vec load_biases(const Flag* from, Index count) {
    return load_flags(from, count) == 0 ? splat(kHidden) : Vec{};
  }

  template <class Element>
  void survey(Heads<const Element>, Threads);

  const AttentionShape& shape_;
  Heads<const Flag> allowed_;
  Heads<const float> bias_;
  Heads<Sight> sights_ = {};  // its positions are panels
};

// The two ways to attend. The workspace is what the mask leaves of the call's.
struct AttentionPath {
  Index (*workspace_size)(const AttentionShape&, int threads);
  void (*run)(const AttentionShape&, const AttentionOperands&, const Mask&, float* workspace,
              Threads);
};
extern const AttentionPath kManyQueries, kFewQueries;

}  // namespace torchplan::TORCHPLAN_ISA

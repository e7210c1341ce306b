// Pointwise steps on NHWC pixels: inside another kernel's registers, or as a pass of their own.
#pragma once

#include "activations.h"
#include "loops.h"

namespace torchplan::TORCHPLAN_ISA {

// The strides with no zero for a dense image.
constexpr PixelStrides resolved(PixelStrides given, Index inputs, Index outputs) {
  return {given.input ? given.input : inputs, given.residual ? given.residual : outputs,
          given.output ? given.output : outputs};
}
constexpr ConvOperands resolved(ConvOperands operands, const ConvShape& shape) {
  operands.strides = resolved(operands.strides, shape.in_channels, shape.out_channels);
  return operands;
}

// A worker's `each` floats of a workspace that starts with `shared` ones.
constexpr float* scratch_in(const ConvOperands& operands, Index shared, Index each, Index worker,
                            int threads) {
  const Index spread = operands.workspace_room / threads / kLineFloats * kLineFloats;
  return operands.workspace + max(shared + worker * each, worker * spread);
}

// From a pixel and a channel on. Null data stay null.
template <class Float>
constexpr Pixels<Float> from_pixel(Pixels<Float> all, Index pixel, Index channel = 0) {
  return {all.data ? all.data + pixel * all.stride + channel : nullptr, all.stride};
}
constexpr Pixels<const float> residual_at(const ConvOperands& operands, Index pixel,
                                          Index channel) {
  return from_pixel<const float>({operands.residual, operands.strides.residual}, pixel, channel);
}
constexpr Pixels<float> output_at(const ConvOperands& operands, Index pixel, Index channel) {
  return {operands.output + pixel * operands.strides.output + channel, operands.strides.output};
}

// A step that ends in a clamp, for one vector of channels. By default it changes nothing.
struct Clamped {
  Vec scale = splat(1), shift = {}, low = splat(-__builtin_inff()), high = splat(__builtin_inff());
  bool adds_last = false;

  Clamped() = default;
  TORCHPLAN_INLINE Clamped(const Pointwise& step, Index channel)
      : scale(load(step.scale + channel)),
        shift(load(step.shift + channel)),
        low(splat(step.low)),
        high(splat(step.high)),
        adds_last(step.adds_last) {}

  TORCHPLAN_INLINE Vec operator()(Vec x) const { return clamp(x * scale + shift); }
  TORCHPLAN_INLINE Vec operator()(Vec x, Vec residual) const {
    return adds_last ? clamp(x * scale + shift) + residual : clamp(x * scale + shift + residual);
  }
  TORCHPLAN_INLINE Vec clamp(Vec x) const { return activate<Activation::kClamp>(x, low, high); }
};

// Whether `finish_tile` takes the step. Others need more registers than a tile leaves.
constexpr bool fits_in_registers(const Pointwise& step) {
  return step.activation == Activation::kClamp || step.activation == Activation::kHardswish;
}

// Takes sums[pixel][vector] through a step to memory. The pointers are at `channel`.
template <int Rows, int Vecs>
TORCHPLAN_INLINE void finish_tile(Vec (&sums)[Rows][Vecs], const Pointwise& step, Index channel,
                                  Pixels<const float> residual, Pixels<float> to) {
  const auto change = [&](auto body) __attribute__((always_inline)) {
    TORCHPLAN_UNROLL
    for (int v = 0; v < Vecs; ++v) {
      TORCHPLAN_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][v] = body(sums[r][v], v * kLanes);
    }
  };
  const auto by_rows = [&](auto pixels, auto body) __attribute__((always_inline)) {
    Strided rows{pixels.data, pixels.stride};
    TORCHPLAN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      auto* row = rows.next();
      TORCHPLAN_UNROLL
      for (int v = 0; v < Vecs; ++v) body(sums[r][v], row + v * kLanes);
    }
  };
  const auto add = [](Vec& x, const float* from) { x += load(from); };
  const float *scale = step.scale + channel, *shift = step.shift + channel;
  change([&](Vec x, int at) { return x * load(scale + at) + load(shift + at); });
  if (residual.data && !step.adds_last) by_rows(residual, add);
  if (step.activation == Activation::kHardswish) {
    change([](Vec x, int) { return x * hard_sigmoid(x); });
  } else {
    if (step.low != -__builtin_inff())
      change([&](Vec x, int) { return at_least(x, splat(step.low)); });
    if (step.high != __builtin_inff())
      change([&](Vec x, int) { return at_most(x, splat(step.high)); });
  }
  if (residual.data && step.adds_last) by_rows(residual, add);
  by_rows(to, [](Vec x, float* to) { store(to, x); });
}

// The pointers are at the first of `channels`. The residual's may be null.
void apply_step(const Pointwise&, Range channels, Index pixels, Pixels<const float> from,
                Pixels<const float> residual, Pixels<float> to);

// Part of the image that a recipe stands for, on the calling thread.
void gather_block(const Gather&, Range pixels, Range channels, Pixels<float> to,
                  Pixels<const float> residual = {});

void gather_all(const Gather&, const float* residual, float* output, Index pixels, Threads);

}  // namespace torchplan::TORCHPLAN_ISA

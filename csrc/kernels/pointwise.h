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

// The pointers are at the first of `channels`. The residual's may be null.
void apply_step(const Pointwise&, Range channels, Index pixels, Pixels<const float> from,
                Pixels<const float> residual, Pixels<float> to);

// Part of the image that a recipe stands for, on the calling thread.
void gather_block(const Gather&, Range pixels, Range channels, Pixels<float> to,
                  Pixels<const float> residual = {});

void gather_all(const Gather&, const float* residual, float* output, Index pixels, Threads);

}  // namespace torchplan::TORCHPLAN_ISA

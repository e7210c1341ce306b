// Step: a Pointwise that owns its arrays, built up from a bias, batch norms and an
// activation.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>

#include "core.h"

namespace torchplan {

class Step {
 public:
  // `bias` may be null.
  Step(Index channels, const float* bias) : channels_(channels), values_(new_values()) {
    std::fill_n(scale(), channels, 1.0f);
    bias ? std::copy_n(bias, channels, shift()) : std::fill_n(shift(), channels, 0.0f);
  }

  // `weight` and `bias` may be null.
  Step normalized(const float* weight, const float* bias, const float* mean, const float* variance,
                  float epsilon) const {
    Step result = *this;
    result.values_ = new_values();
    const float *old_scale = scale(), *old_shift = shift();
    float* __restrict scale = result.scale(), * __restrict shift = result.shift();
    for (Index c = 0; c < channels_; ++c) {
      const float factor = (weight ? weight[c] : 1.0f) / std::sqrt(variance[c] + epsilon);
      scale[c] = old_scale[c] * factor;
      shift[c] = (old_shift[c] - mean[c]) * factor + (bias ? bias[c] : 0.0f);
    }
    return result;
  }

  Step activated(Activation activation, float low, float high) const {
    Step result = *this;
    result.activation_ = activation, result.low_ = low, result.high_ = high;
    result.activated_ = true;
    return result;
  }

  Index channels() const { return channels_; }
  bool is_activated() const { return activated_; }

  Pointwise view() const { return {scale(), shift(), activation_, low_, high_}; }

 private:
  Index padded() const { return channels_ + kPointwiseSlack; }
  float* scale() const { return values_.get(); }
  float* shift() const { return scale() + padded(); }

  std::shared_ptr<float[]> new_values() const {
    std::shared_ptr<float[]> values(new float[2 * padded()]);
    for (Index array = 0; array < 2; ++array) {
      std::fill_n(values.get() + array * padded() + channels_, kPointwiseSlack, 0.0f);
    }
    return values;
  }

  Index channels_;
  std::shared_ptr<float[]> values_;  // copies share them, and nobody changes them
  bool activated_ = false;
  Activation activation_ = Activation::kClamp;
  float low_ = -std::numeric_limits<float>::infinity(), high_ = -low_;
};

}  // namespace torchplan

// Seeded random problems for selftest.cpp, and buffers that show a stray access.
#pragma once

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <limits>
#include <random>
#include <vector>

#include "core.h"

namespace torchplan {
namespace {

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

std::mt19937 chance;

Index between(Index low, Index high) { return low + chance() % (high - low + 1); }
bool coin() { return between(0, 1); }
Extent extent(Index low, Index high) { return {between(low, high), between(low, high)}; }
Index one_of(std::initializer_list<Index> all) { return all.begin()[between(0, all.size() - 1)]; }
Index any_channels() { return one_of({1, 3, 4, 7, 8, 9, 16, 17, 24, 31, 34, 40, 48, 65}); }

// The last worker goes first and so takes every task, with the last share of the workspace.
Threads any_threads() {
  const auto backwards = [](Index begin, Index end, Index, Threads::Body body, void* context) {
    for (Index worker = end - 1; worker >= begin; --worker) body(worker, worker + 1, context);
    return std::int32_t{0};
  };
  return {backwards, int(one_of({1, 2, 5, 64}))};
}

// Floats between two bands of NaN. A stray write shows in the bands, and a stray read in the
// result.
class Buffer {
 public:
  explicit Buffer(Index size) : values_(size + 2 * kBand, kNaN) {}

  static Buffer noise(Index size, float scale = 1) {
    Buffer buffer(size);
    for (Index at = 0; at < size; ++at) buffer[at] = scale * (chance() / 0x1p31 - 1);
    return buffer;
  }

  float* data() { return values_.data() + kBand; }
  float& operator[](Index at) { return data()[at]; }
  Index size() const { return values_.size() - 2 * kBand; }

  bool intact() const {
    const auto is_nan = [](float value) { return std::isnan(value); };
    return std::all_of(values_.begin(), values_.begin() + kBand, is_nan) &&
           std::all_of(values_.end() - kBand, values_.end(), is_nan);
  }

 private:
  static constexpr Index kBand = 256;
  std::vector<float> values_;
};

// An image that is dense, or else some channels of a wider one whose others are NaN.
class Slice {
 public:
  Slice(Buffer dense, Index channels, bool may_be_narrower = true)
      : channels_(channels),
        pixels_(dense.size() / channels),
        stride_(channels + (may_be_narrower && coin() ? between(1, 20) : 0)),
        wide_((pixels_ - 1) * stride_ + channels) {
    for (Index at = 0; at < dense.size(); ++at) (*this)[at] = dense[at];
  }

  float* data() { return wide_.data(); }
  Index stride() const { return stride_ == channels_ ? 0 : stride_; }
  float& operator[](Index at) { return wide_[at / channels_ * stride_ + at % channels_]; }

  // All NaN if anything outside the slice was written.
  Buffer dense() {
    Buffer values(pixels_ * channels_);
    bool intact = wide_.intact();
    for (Index at = 0; at < wide_.size(); ++at)
      intact &= at % stride_ < channels_ || std::isnan(wide_[at]);
    for (Index at = 0; at < values.size() && intact; ++at) values[at] = (*this)[at];
    return values;
  }

 private:
  Index channels_, pixels_, stride_;
  Buffer wide_;
};

using Exact = std::vector<double>;  // images are NHWC

// As a share of the largest right value, or of 1 if that is more.
double error_of(Buffer actual, const Exact& expected) {
  double worst = actual.intact() ? 0 : kInfinity, largest = 1;
  for (Index at = 0; at < Index(expected.size()); ++at) {
    if (std::isnan(actual[at]) != std::isnan(expected[at])) return kInfinity;
    worst = std::fmax(worst, std::abs(actual[at] - expected[at]));
    largest = std::fmax(largest, std::abs(expected[at]));
  }
  return worst / largest;
}

// [batch][rows][columns] to [batch][columns][rows].
template <class Values>
Values transposed(Values from, Index batch, Index rows, Index columns) {
  Values to = from;
  for (Index at = 0; at < batch * rows * columns; ++at) {
    const Index image = at / (rows * columns), row = at / columns % rows, column = at % columns;
    to[(image * columns + column) * rows + row] = from[at];
  }
  return to;
}

class AnyStep {
 public:
  explicit AnyStep(Index channels)
      : scale_(Buffer::noise(channels, 2)), shift_(Buffer::noise(channels)) {}

  Pointwise view() { return {scale_.data(), shift_.data(), activation_, low_, high_, adds_last_}; }

  double operator()(double x, Index channel, double residual) {
    x = x * scale_[channel] + shift_[channel];
    return adds_last_ ? activated(x) + residual : activated(x + residual);
  }

 private:
  double activated(double x) const {
    switch (activation_) {
      case Activation::kClamp:
        return std::clamp<double>(x, low_, high_);
      case Activation::kLeakyRelu:
        return x > 0 ? x : x * low_;
      case Activation::kHardswish:
        return x * std::clamp(x + 3, 0.0, 6.0) / 6;
      case Activation::kSilu:
        return x / (1 + std::exp(-x));
      case Activation::kGelu:
        return x * std::erfc(-x * M_SQRT1_2) / 2;
      case Activation::kSigmoid:
        return 1 / (1 + std::exp(-x));
      case Activation::kHardsigmoid:
        return std::clamp(x + 3, 0.0, 6.0) / 6;
      default:
        break;
    }
    return x * (1 + std::tanh(std::sqrt(M_2_PI) * (x + 0.044715 * x * x * x))) / 2;
  }

  Buffer scale_, shift_;
  Activation activation_ =
      coin() ? Activation::kClamp : Activation(between(1, Index(Activation::kHardsigmoid)));
  float low_ = -0.25f, high_ = coin() ? 1.5f : kInfinity;
  bool adds_last_ = coin();
};

// An image in up to three parts, perhaps with a step after them.
class AnyRecipe {
 public:
  AnyRecipe(Index pixels, Index channels) : pixels_(pixels), channels_(channels), step_(channels) {
    for (Index left = channels; left > 0; left -= sources_.back().channels) {
      const Index some = parts_.size() == 2 ? left : between(1, left);
      parts_.emplace_back(Buffer::noise(pixels * some, 4), some);
      sources_.push_back({parts_.back().data(), some, parts_.back().stride()});
    }
  }

  Gather view() { return {sources_.data(), Index(sources_.size()), has_step_ ? &view_ : nullptr}; }
  float& first_value() { return parts_[0][0]; }

  Exact exact(const float* residual = nullptr) {
    Exact image;
    for (Index pixel = 0; pixel < pixels_; ++pixel) {
      for (const Source& source : sources_) {
        for (Index channel = 0; channel < source.channels; ++channel) {
          const Index at = image.size();
          const double x = source.data[pixel * std::max(source.stride, source.channels) + channel];
          image.push_back(has_step_ ? step_(x, at % channels_, residual ? residual[at] : 0) : x);
        }
      }
    }
    return image;
  }

 private:
  Index pixels_, channels_;
  std::vector<Slice> parts_;
  std::vector<Source> sources_;
  AnyStep step_;
  Pointwise view_ = step_.view();
  bool has_step_ = between(0, 3);
};

Index area(Extent extent) { return extent.h * extent.w; }

// Draws the input's size, and works out the output's.
ConvShape with_sizes(ConvShape s) {
  for (Index Extent::* axis : {&Extent::h, &Extent::w}) {
    const Index reach = s.dilation.*axis * (s.filter.*axis - 1) + 1 - 2 * s.padding.*axis;
    s.input.*axis = std::max<Index>(reach, 1) + between(0, 14);
    s.output.*axis = (s.input.*axis - reach) / s.stride.*axis + 1;
  }
  return s;
}

ConvShape any_shape(Index groups, Index inputs, Index outputs) {
  ConvShape s{};
  s.batch = between(1, 2), s.groups = groups;
  s.in_channels = groups * inputs, s.out_channels = groups * outputs;
  s.filter = extent(1, 4), s.stride = extent(1, 3);
  s.padding = extent(0, 3), s.dilation = extent(1, 2);
  return s;
}

// Calls body(pixel in `near`, tap, pixel in `far`) for each window on `far` and each tap inside it.
template <class Body>
void for_each_tap(const ConvShape& s, Extent near, Extent far, Body body) {
  for (Index pixel = 0; pixel < s.batch * area(near); ++pixel) {
    for (Index tap = 0; tap < area(s.filter); ++tap) {
      const Index y = pixel / near.w % near.h * s.stride.h + tap / s.filter.w * s.dilation.h;
      const Index x = pixel % near.w * s.stride.w + tap % s.filter.w * s.dilation.w;
      const Index row = y - s.padding.h, column = x - s.padding.w;
      if (row < 0 || row >= far.h || column < 0 || column >= far.w) continue;
      body(pixel, tap, (pixel / area(near) * far.h + row) * far.w + column);
    }
  }
}

}  // namespace
}  // namespace torchplan

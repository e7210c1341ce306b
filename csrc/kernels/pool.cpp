// Max and average pooling of NHWC images, with vectors along channels.
#include "pool.h"

#include "bands.h"
#include "kernels.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

constexpr int kVecs = 4;  // at once, so that their chains of operations overlap
constexpr Index kGroup = kVecs * kLanes;
constexpr Index kScratchFloats = 4096;  // on the stack, and half of the first-level cache

struct Taps {
  Index count, stride;
};

// Calls body(Constant<vectors>{}, at, count) for whole groups of vectors, then for single ones.
template <class Body>
TORCHPLAN_INLINE void for_each_group(Index floats, Body body) {
  Index at = 0;
  for (; at + kGroup <= floats; at += kGroup) body(Constant<kVecs>{}, at, kLanes);
  for (; at + kLanes <= floats; at += kLanes) body(Constant<1>{}, at, kLanes);
  if (at < floats) body(Constant<1>{}, at, floats - at);
}

// One window to one pixel. A sum is taken row by row, and then multiplied by `share`.
template <bool Maximum>
TORCHPLAN_INLINE void reduce(const float* from, Taps down, Taps across, float share, float* to,
                             Index channels) {
  for_each_group(channels, [&](auto vectors, Index at, Index count) __attribute__((always_inline)) {
    constexpr int kCount = decltype(vectors)::value;
    Vec results[kCount];
    for (Vec& result : results) result = splat(Maximum ? -__builtin_inff() : 0);
    for (Index i = 0; i < down.count && across.count > 0; ++i) {
      const float* tap = from + i * down.stride + at;
      Vec row[kCount];
      TORCHPLAN_UNROLL
      for (int v = 0; v < kCount; ++v) row[v] = load_up_to(tap + v * kLanes, count);
      for (Index j = 1; j < across.count; ++j) {
        tap += across.stride;
        TORCHPLAN_UNROLL
        for (int v = 0; v < kCount; ++v) {
          row[v] = combine<Maximum>(row[v], load_up_to(tap + v * kLanes, count));
        }
      }
      TORCHPLAN_UNROLL
      for (int v = 0; v < kCount; ++v) {
        results[v] = i == 0 ? row[v] : combine<Maximum>(results[v], row[v]);
      }
    }
    TORCHPLAN_UNROLL
    for (int v = 0; v < kCount; ++v) {
      store_up_to(to + at + v * kLanes, Maximum ? results[v] : results[v] * share, count);
    }
  });
}

// A row of the output. `input` is at the first row of its windows.
template <bool Maximum>
class Row {
 public:
  Row(const ConvShape& s, const Pooling& pooling, Span down)
      : s_(s), pooling_(pooling), down_(down) {}

  void compute(const float* input, float* output, Index channels) const {
    // Where windows overlap much, each column of taps is reduced once, into scratch space.
    const bool overlap = s_.filter.h > 1 && s_.filter.w > 2 * s_.stride.w && s_.dilation.w == 1;
    if (overlap && s_.output.w > 1 && s_.filter.w <= kColumns / 2) {
      for (Index at = 0; at < channels; at += kDepth) {
        by_columns(input + at, output + at, min(kDepth, channels - at));
      }
    } else {
      by_windows(input, output, channels);
    }
  }

 private:
  static constexpr Index kDepth = 64, kColumns = kScratchFloats / kDepth;

  void by_windows(const float* input, float* output, Index channels) const {
    const Index pixel = pooling_.strides.input, next = s_.dilation.w * pixel, below = rows().stride;
    for (Index x = 0; x < s_.output.w; ++x, output += pooling_.strides.output) {
      const Span across = span(x);
      const auto window = [&](Index height, Index width) __attribute__((always_inline)) {
        reduce<Maximum>(input + across.first * pixel, {height, below}, {width, next}, share(across),
                        output, channels);
      };
      // The common sizes are unrolled.
      if (down_.taps == 2 && across.taps == 2) {
        window(2, 2);
      } else if (down_.taps == 3 && across.taps == 3) {
        window(3, 3);
      } else {
        window(down_.taps, across.taps);
      }
    }
  }

  void by_columns(const float* input, float* output, Index channels) const {
    alignas(64) float columns[kScratchFloats];
    Index first = 0, end = 0;  // of the input's columns, those that are in `columns`
    for (Index x = 0; x < s_.output.w; ++x, output += pooling_.strides.output) {
      const Span across = span(x);
      if (across.first + across.taps > end) {
        first = across.first, end = min(first + kColumns, s_.input.w);
        for (Index column = first; column < end; ++column) {
          reduce<Maximum>(input + column * pooling_.strides.input, {1, 0}, rows(), 1,
                          columns + (column - first) * kDepth, channels);
        }
      }
      reduce<Maximum>(columns + (across.first - first) * kDepth, {1, 0}, {across.taps, kDepth},
                      share(across), output, channels);
    }
  }

  Taps rows() const { return {down_.taps, s_.dilation.h * s_.input.w * pooling_.strides.input}; }

  Span span(Index x) const {
    return {x * s_.stride.w - s_.padding.w, s_.filter.w, s_.dilation.w, s_.input.w, s_.padding.w};
  }

  float share(Span across) const {
    if (pooling_.divisor) return 1.0f / pooling_.divisor;
    return 1.0f / (pooling_.count_padding ? down_.padded_taps * across.padded_taps
                                          : down_.taps * across.taps);
  }

  const ConvShape& s_;
  const Pooling& pooling_;
  const Span down_;
};

// An item is a row and, where there are too few of those, a share of the channels.
template <bool Maximum>
void pool_rows(const ConvShape& s, Pooling pooling, const float* input, float* output,
               Threads threads) {
  const Index rows = s.batch * s.output.h;
  const Index shares = min(ceil_div(threads.count, rows), ceil_div(s.in_channels, kGroup));
  const Index floats = rows * s.output.w * s.in_channels * (s.filter.h * s.filter.w + 1);
  for_each_band(threads, rows * shares, floats, [&](Range band) {
    for (Index item = band.begin; item < band.end; ++item) {
      const Index row = item / shares;
      const Range channels = part({0, s.in_channels}, item % shares, shares, kGroup);
      const Span down(row % s.output.h * s.stride.h - s.padding.h, s.filter.h, s.dilation.h,
                      s.input.h, s.padding.h);
      const Index first = (row / s.output.h * s.input.h + down.first) * s.input.w;
      Row<Maximum>(s, pooling, down)
          .compute(input + first * pooling.strides.input + channels.begin,
                   output + row * s.output.w * pooling.strides.output + channels.begin,
                   channels.size());
    }
  });
}

// The sum of some pixels, times `share`. It is taken by halves, so that its error hardly grows.
constexpr Index kSumChannels = 256;
void sum(const float* from, Taps pixels, float share, float* to, Index channels) {
  constexpr Index kRun = 64;
  if (pixels.count <= kRun) return reduce<false>(from, {1, 0}, pixels, share, to, channels);
  alignas(64) float halves[2 * kSumChannels];
  const Index half = pixels.count / 2;
  sum(from, {half, pixels.stride}, 1, halves, channels);
  sum(from + half * pixels.stride, {pixels.count - half, pixels.stride}, 1, halves + kSumChannels,
      channels);
  reduce<false>(halves, {1, 0}, {2, kSumChannels}, share, to, channels);
}

// The mean of whole images. Threads share out channels, or bands of a large and shallow image.
void global_average(const ConvShape& s, Pooling pooling, const float* input, float* output,
                    Threads threads) {
  constexpr Index kBands = kScratchFloats / kSumChannels;
  const Index pixels = s.input.h * s.input.w, stride = pooling.strides.input;
  const Index depth = s.in_channels, floats = pixels * depth;
  const float share = 1.0f / (pooling.divisor ? pooling.divisor : pixels);
  if (depth <= kSumChannels && floats >= 2 * kBandFloats) {
    for (Index image = 0; image < s.batch; ++image) {
      alignas(64) float sums[kScratchFloats];
      for_each_band(threads, kBands, floats, [&](Range bands) {
        for (Index band = bands.begin; band < bands.end; ++band) {
          const Range mine = part({image * pixels, (image + 1) * pixels}, band, kBands);
          sum(input + mine.begin * stride, {mine.size(), stride}, 1, sums + band * kSumChannels,
              depth);
        }
      });
      sum(sums, {kBands, kSumChannels}, share, output + image * pooling.strides.output, depth);
    }
    return;
  }
  const Index shares = ceil_div(depth, kSumChannels);
  for_each_band(threads, s.batch * shares, s.batch * floats, [&](Range band) {
    for (Index item = band.begin; item < band.end; ++item) {
      const Index image = item / shares;
      const Range channels = part({0, depth}, item % shares, shares, kLineFloats);
      sum(input + image * pixels * stride + channels.begin, {pixels, stride}, share,
          output + image * pooling.strides.output + channels.begin, channels.size());
    }
  });
}

}  // namespace

void pool(const ConvShape& s, Pooling pooling, const float* input, float* output, Threads threads) {
  if (s.batch * s.in_channels * s.output.h * s.output.w == 0) return;
  if (!pooling.strides.input) pooling.strides.input = s.in_channels;
  if (!pooling.strides.output) pooling.strides.output = s.in_channels;
  const bool global = s.output.h * s.output.w == 1 && s.padding.h + s.padding.w == 0 &&
                      s.filter.h == s.input.h && s.filter.w == s.input.w;
  const auto average = global ? global_average : pool_rows<false>;
  (pooling.maximum ? pool_rows<true> : average)(s, pooling, input, output, threads);
}

void unpool(const ConvShape& shape, const float* grad_output, const Index* indices,
            bool channels_last, float* grad_input, Threads threads) {
  // A unit is one plane, or one image's planes side by side, which tasks may share by channels.
  const Index depth = channels_last ? shape.in_channels : 1;
  const Index units = shape.batch * shape.in_channels / depth;
  const Index inputs = shape.input.h * shape.input.w, outputs = shape.output.h * shape.output.w;
  const Index shares = min(ceil_div(threads.count, units), ceil_div(depth, kLineFloats));
  const Index batches = min(units, 4 * threads.count);
  for_each_task(threads, batches * shares, [&](Index task, Index) {
    const Range mine = part({0, units}, task / shares, batches);
    const Range channels = part({0, depth}, task % shares, shares, kLineFloats);
    for (Index unit = mine.begin; unit < mine.end; ++unit) {
      float* to = grad_input + unit * inputs * depth;
      if (shares == 1) __builtin_memset(to, 0, inputs * depth * sizeof(float));
      for (Index pixel = 0; pixel < inputs && shares > 1; ++pixel) {
        __builtin_memset(to + pixel * depth + channels.begin, 0, channels.size() * sizeof(float));
      }
      for (Index at = unit * outputs * depth; at < (unit + 1) * outputs * depth; at += depth) {
        for (Index c = channels.begin; c < channels.end; ++c) {
          const Index pixel = indices[at + c];
          if (pixel >= 0 && pixel < inputs) to[pixel * depth + c] += grad_output[at + c];
        }
      }
    }
  });
}

}  // namespace torchplan::TORCHPLAN_ISA

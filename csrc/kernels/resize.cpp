// Linear interpolation of NHWC images, with vectors along channels.
#include "bands.h"
#include "kernels.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

// Where a coordinate lies: `share` of the way from `before` to the next.
struct Between {
  Index before;
  float share;

  explicit Between(float at) : before(Index(at)), share(at - float(before)) {}

  TORCHPLAN_INLINE Vec mix(Vec a, Vec b) const { return a * (1 - share) + b * share; }
};

// A neighbour with no share is not read: it may be infinite, or lie outside the image.
template <bool TwoRows>
void resize_row(const Resize& r, Between y, Pixels<const float> input, Pixels<float> output) {
  const Index below = r.input.w * input.stride, channels = r.channels;
  const auto column = [&](const float* from, Index count) __attribute__((always_inline)) {
    const Vec upper = load_up_to(from, count);
    return TwoRows ? y.mix(upper, load_up_to(from + below, count)) : upper;
  };
  for (Index pixel = 0; pixel < r.output.w; ++pixel) {
    const Between x(r.columns[pixel]);
    const float* from = input.data + x.before * input.stride;
    float* to = output.data + pixel * output.stride;
    if (x.share == 0) {
      for_each_vector(channels, [&](Index at, Index count) __attribute__((always_inline)) {
        store_up_to(to + at, column(from + at, count), count);
      });
    } else {
      for_each_vector(channels, [&](Index at, Index count) __attribute__((always_inline)) {
        const Vec left = column(from + at, count), right = column(from + input.stride + at, count);
        store_up_to(to + at, x.mix(left, right), count);
      });
    }
  }
}

}  // namespace

void resize(const Resize& r, Pixels<const float> input, Pixels<float> output, Threads threads) {
  if (!input.stride) input.stride = r.channels;
  if (!output.stride) output.stride = r.channels;
  const Index rows = r.batch * r.output.h;
  for_each_band(threads, rows, 2 * rows * r.output.w * r.channels, [&](Range band) {
    for (Index row = band.begin; row < band.end; ++row) {
      const Between y(r.rows[row % r.output.h]);
      const Index first = (row / r.output.h * r.input.h + y.before) * r.input.w;
      (y.share == 0
           ? resize_row<false>
           : resize_row<true>)(r, y, {input.data + first * input.stride, input.stride},
                               {output.data + row * r.output.w * output.stride, output.stride});
    }
  });
}

}  // namespace torchplan::TORCHPLAN_ISA

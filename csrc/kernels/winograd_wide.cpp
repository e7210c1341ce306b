// Winograd convolution beyond 3 x 3 at stride 1: for 5 x 5 filters, and for stride 2.
#include "kernels.h"
#include "winograd.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

// Four outputs of three taps at stride 2, in nine products. The even inputs meet the outer taps by
// F(4, 2) on the points 0, 1, -1, 1/2 and infinity. The odd ones all meet the middle tap.
struct EveryOther {
  static constexpr int kOutputs = 4, kTaps = 3, kStride = 2, kSide = 9, kFilters = 6;

  static TORCHPLAN_INLINE void input(const Vec (&d)[9], Vec (&v)[9]) {
    const Vec odd = d[6] - d[2], even = d[4] - 0.5f * d[2], high = d[6] - 0.5f * d[4];
    v[0] = odd - 0.5f * (d[4] - d[0]), v[1] = high + even, v[2] = high - even, v[3] = odd;
    v[4] = d[8] - d[4] - 0.5f * odd;
    v[5] = d[1], v[6] = d[3], v[7] = d[5], v[8] = d[7];
  }

  static TORCHPLAN_INLINE void filter(const Vec (&g)[3], Vec (&u)[6]) {
    u[0] = 2 * g[0], u[1] = g[0] + g[2], u[2] = (g[2] - g[0]) / 3,
    u[3] = (8 * g[0] + 4 * g[2]) / -3;
    u[4] = g[2], u[5] = g[1];
  }

  static TORCHPLAN_INLINE void output(const Vec (&m)[9], Vec (&y)[4]) {
    const Vec sum = m[1] + m[2], gap = m[1] - m[2];
    y[0] = m[0] + sum + m[3] + m[5], y[1] = gap + 0.5f * m[3] + m[6];
    y[2] = sum + 0.25f * m[3] + m[7], y[3] = gap + 0.125f * m[3] + m[4] + m[8];
  }
};

// Up to 8 x 8 taps at stride 2, on a few NHWC channels. Each 2 x 2 square of pixels counts as one
// pixel with four times the channels, which makes it F(M x M, 4 x 4) at stride 1.
template <int M>
class Squares : public Winograd<Transforms<M, 4>, Transforms<M, 4>> {
  using Base = Winograd<Transforms<M, 4>, Transforms<M, 4>>;
  using Base::operands_, Base::reader_, Base::shape_, typename Base::Reader;
  static constexpr int kSide = Reader::kRows;

 public:
  using Base::Base;

  static Index depth(const ConvShape& shape) { return 4 * shape.in_channels; }
  Index chunks() const { return 1; }

  static void pack(const ConvShape& shape, Filters filters, Range outs, float* to, Index stride) {
    const Filters spread = {filters.data, filters.out_stride, filters.in_stride,
                            2 * filters.h_stride, 2 * filters.w_stride};
    for (Index at = 0; at < depth(shape); ++at) {
      const Index in = at % shape.in_channels, x = at / shape.in_channels % 2,
                  y = at / shape.in_channels / 2;
      const Extent taps = {ceil_div(shape.filter.h - y, 2), ceil_div(shape.filter.w - x, 2)};
      const Index corner = in * filters.in_stride + y * filters.h_stride + x * filters.w_stride;
      to = Base::pack_row(spread, corner, taps, outs, to, stride);
    }
  }

  void transform_inputs(Range tiles, Index, Pixels<float> to, Index stride, float* buffer) const {
    const Index pitch = round_up(depth(shape_), kLanes);
    reader_.tiling.for_each_run(tiles, [&](const Run& run) {
      const Index width = (run.tiles - 1) * M + kSide;
      for (Index row = 0; row < 2 * kSide; ++row) {
        copy_row(run, row, width, {buffer + row / 2 * width * pitch, pitch});
      }
      for (Index tile = 0; tile < run.tiles; ++tile) {
        const float* pixels[kSide][kSide];
        for (Index at = 0; at < kSide * kSide; ++at) {
          pixels[at / kSide][at % kSide] =
              buffer + (at / kSide * width + tile * M + at % kSide) * pitch;
        }
        Reader::transform_one(pixels, pitch, to.data + (run.first + tile) * to.stride, stride);
      }
    });
  }

 private:
  // One row of pixels, to its half of each square. The even row comes first, and clears them.
  void copy_row(const Run& run, Index row, Index width, Pixels<float> to) const {
    const Index channels = shape_.in_channels, pair = 2 * channels,
                floats = shape_.input.w * channels;
    if (row % 2 == 0) __builtin_memset(to.data, 0, width * to.stride * sizeof(float));
    const Index y = 2 * run.y + row - shape_.padding.h;
    if (y < 0 || y >= shape_.input.h) return;
    const Index gap = operands_.strides.input;
    const float* from = operands_.input + (run.image * shape_.input.h + y) * shape_.input.w * gap;
    float* half = to.data + row % 2 * pair;
    if (gap != channels) {
      for (Index x = 0, column = 2 * run.x - shape_.padding.w; x < 2 * width; ++x, ++column) {
        if (column < 0 || column >= shape_.input.w) continue;
        __builtin_memcpy(half + x / 2 * to.stride + x % 2 * channels, from + column * gap,
                         channels * sizeof(float));
      }
      return;
    }
    Index at = (2 * run.x - shape_.padding.w) * channels;
    // Lanes past the pair are zero, and fall on what is written later or stays zero.
    const bool roomy = row % 2 * pair + round_up(pair, kLanes) <= to.stride;
    for (Index x = 0; x < width; ++x, at += pair, half += to.stride) {
      if (roomy && at >= 0 && at + pair <= floats) {
        for (Index c = 0; c < pair; c += kLanes)
          store(half + c, load_up_to(from + at + c, pair - c));
      } else {
        for (Index c = max(-at, 0); c < min(pair, floats - at); ++c) half[c] = from[at + c];
      }
    }
  }
};

}  // namespace

const ConvKernel kWinogradFive = kTiled<Winograd<Transforms<4, 5>, Transforms<4, 5>>>;
const ConvKernel kWinogradStrided = kTiled<Winograd<EveryOther, EveryOther>>;
const ConvKernel kWinograd3Stem = kTiled<Squares<3>>, kWinograd5Stem = kTiled<Squares<5>>;

}  // namespace torchplan::TORCHPLAN_ISA

// A 1x1 convolution by one level of Strassen's algorithm: seven products for eight.
//
// A tile is two neighbouring pixels of one image, and the channels in and out are cut in halves,
// which must be whole vectors. A pixel alone at an image's end pairs with zeros. NHWC only.
#include "kernels.h"
#include "pointwise.h"
#include "tiled.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

class Strassen {
  static constexpr Index kChunk = 256;  // channels of each half

 public:
  static constexpr int kPoints = 7, kFilterPoints = 7;
  static constexpr Index kBufferFloats = max(4 * kChunk, 2 * kProductTiles * 2 * kPanelWidth);

  static Term term(int number) { return {number, number}; }
  static Index depth(const ConvShape& shape) { return shape.in_channels / 2; }
  static Index columns(const ConvShape& shape) { return shape.out_channels / 2; }

  // Transformed inputs stay in the second-level cache.
  static Index block(Blocking blocking, Index tile_floats, Index sharers) {
    const Index tiles = caches().second / 2 / tile_floats;
    return blocking == Blocking::kShared ? clamp(2 * sharers * tiles, 54, 108)
                                         : clamp(tiles, 24, 54);
  }

  static void pack(const ConvShape& shape, Filters filters, Range outs, float* to, Index stride) {
    for (Index in = 0; in < depth(shape); ++in) {
      for (Index out = outs.begin; out < outs.end; out += kLanes, to += kLanes) {
        const auto quarter = [&](int row, int column) {
          return gather(filters.data + (in + row * depth(shape)) * filters.in_stride +
                            (out + column * columns(shape)) * filters.out_stride,
                        filters.out_stride, kLanes);
        };
        const Vec a = quarter(0, 0), b = quarter(0, 1), c = quarter(1, 0), d = quarter(1, 1);
        store_points(to, stride, {a + d, a, b - d, c - a, d, a + b, c + d});
      }
    }
  }

  Strassen(const ConvShape& shape, const ConvOperands& operands)
      : shape_(shape),
        operands_(operands),
        plane_(shape.output.h * shape.output.w),
        pairs_(ceil_div(plane_, 2)) {}

  Index tiles() const { return shape_.batch * pairs_; }
  Index chunks() const { return ceil_div(depth(shape_), kChunk); }

  void transform_inputs(Range tiles, Index chunk, Pixels<float> to, Index stride,
                        float* buffer) const {
    alignas(64) static constexpr float kZeros[kChunk] = {};
    const Index half = depth(shape_);
    const Range first = piece({0, half}, chunk, kChunk);
    for_each_tile(tiles, [&](Index tile, Index pixel, Index count) {
      const float* from[2][2] = {{kZeros, kZeros}, {kZeros, kZeros}};
      for (int side = 0; side < 2; ++side) {
        const Range channels = {first.begin + side * half, first.end + side * half};
        if (operands_.gather) {
          gather_block(*operands_.gather, {pixel, pixel + count}, channels,
                       {buffer + side * kChunk, 2 * kChunk});
        }
        for (Index row = 0; row < count; ++row) {
          from[row][side] = operands_.gather ? buffer + (2 * row + side) * kChunk
                                             : input_of(pixel + row) + channels.begin;
        }
      }
      float* points = to.data + tile * to.stride + first.begin;
      for (Index at = 0; at < first.size(); at += kLanes) {
        const Vec a = load(from[0][0] + at), b = load(from[0][1] + at);
        const Vec c = load(from[1][0] + at), d = load(from[1][1] + at);
        store_points(points + at, stride, {a + d, c + d, a, d, a + b, c - a, b - d});
      }
    });
  }

  void locate(Range tiles, Range outs, Destination& to) const {
    for_each_tile(tiles, [&](Index tile, Index pixel, Index) { to.corners[tile] = pixel; });
    for (; to.count < 4; ++to.count)
      to.offsets[to.count] = {to.count / 2, outs.begin + to.count % 2 * columns(shape_)};
  }

  // A clamp is applied on the way out. Other steps take a pass over the sums.
  void transform_outputs(Range tiles, Range outs, const float* products, Index stride,
                         float* buffer) const {
    const Index half = columns(shape_);
    const bool clamps = operands_.epilogue.activation == Activation::kClamp;
    const float* residual = operands_.residual;
    float* output = operands_.output;
    const PixelStrides strides = operands_.strides;
    for (Index out = outs.begin; out < outs.end; out += kLanes) {
      const Clamped steps[2] = {{operands_.epilogue, out}, {operands_.epilogue, out + half}};
      for_each_tile(
          tiles, [&](Index tile, Index pixel, Index count) __attribute__((always_inline)) {
            Strided<const float> points{products + tile * kPanelWidth + (out - outs.begin), stride};
            Vec m[kPoints];
            TORCHPLAN_UNROLL
            for (Vec& product : m) product = load(points.next());
            const Vec sums[4] = {m[0] + m[3] - m[4] + m[6], m[2] + m[4], m[1] + m[3],
                                 m[0] - m[1] + m[2] + m[5]};
            TORCHPLAN_UNROLL
            for (int at = 0; at < 4; ++at) {
              if (at >= 2 * count) break;
              const Index row = pixel + at / 2, channel = out + at % 2 * half;
              if (!clamps) {
                store(buffer + (4 * tile + at) * kPanelWidth + (out - outs.begin), sums[at]);
              } else {
                const Clamped& step = steps[at % 2];
                store(output + row * strides.output + channel,
                      residual ? step(sums[at], load(residual + row * strides.residual + channel))
                               : step(sums[at]));
              }
            }
          });
    }
    if (!clamps) finish(tiles, outs, buffer);
  }

 private:
  static TORCHPLAN_INLINE void store_points(float* to, Index stride, const Vec (&values)[kPoints]) {
    Strided<float> points{to, stride};
    TORCHPLAN_UNROLL
    for (const Vec& value : values) store(points.next(), value);
  }

  // Calls body(its number among `tiles`, its first output pixel, its pixels).
  template <class Body>
  TORCHPLAN_INLINE void for_each_tile(Range tiles, Body body) const {
    Index at = tiles.begin % pairs_ * 2, image = tiles.begin / pairs_ * plane_;
    for (Index tile = 0; tile < tiles.size(); ++tile) {
      body(tile, image + at, min(plane_ - at, 2));
      if ((at += 2) >= plane_) at = 0, image += plane_;
    }
  }

  const float* input_of(Index pixel) const {
    const ConvShape& s = shape_;
    if (s.stride.h > 1 || s.stride.w > 1) {
      const Index y = pixel % plane_ / s.output.w * s.stride.h, x = pixel % s.output.w * s.stride.w;
      pixel = (pixel / plane_ * s.input.h + y) * s.input.w + x;
    }
    return operands_.input + pixel * operands_.strides.input;
  }

  // From sums[pixel][half][panel's columns], an image at a time.
  void finish(Range tiles, Range outs, const float* sums) const {
    const Index half = columns(shape_);
    for (Index tile = tiles.begin, count; tile < tiles.end;
         tile += count, sums += 4 * count * kPanelWidth) {
      const Index at = tile % pairs_ * 2;
      count = min(tiles.end - tile, pairs_ - at / 2);
      for (int side = 0; side < 2; ++side) {
        const Range channels = {outs.begin + side * half, outs.end + side * half};
        const Index pixel = tile / pairs_ * plane_ + at;
        apply_step(operands_.epilogue, channels, min(2 * count, plane_ - at),
                   {sums + side * kPanelWidth, 2 * kPanelWidth},
                   residual_at(operands_, pixel, channels.begin),
                   output_at(operands_, pixel, channels.begin));
      }
    }
  }

  const ConvShape& shape_;
  const ConvOperands& operands_;
  const Index plane_, pairs_;
};

}  // namespace

const ConvKernel kStrassen = kTiled<Strassen>;

}  // namespace torchplan::TORCHPLAN_ISA

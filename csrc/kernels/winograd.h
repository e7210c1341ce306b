// Winograd convolution, with a one-dimensional algorithm Down the columns and one Across the rows.
//
// A filter with more taps than those take is cut into parts, which count as more input channels,
// each from a shifted image.
#pragma once

#include "tiled.h"
#include "winograd_tiles.h"

namespace torchplan::TORCHPLAN_ISA {

template <class Down, class Across>
class Winograd {
 protected:
  static constexpr int H = Down::kOutputs, M = Across::kOutputs;
  using Reader = TileReader<H, M, Down::input, Across::input, Across::kStride>;

 public:
  static constexpr int kPoints = Down::kSide * Across::kSide;
  static constexpr int kFilterPoints = Down::kFilters * Across::kFilters;
  static constexpr Index kBufferFloats = Reader::kWindowFloats;

  // Those that share a point of the filters follow each other, and so find it in the cache.
  static Term term(int number) {
    if constexpr (kFilterPoints == kPoints) return {number, number};
    static constexpr struct Terms {
      Term at[kPoints] = {};
      constexpr Terms() {
        for (int filter = 0, count = 0; filter < kFilterPoints; ++filter) {
          for (int point = 0; point < kPoints; ++point) {
            const int row = min(point / Across::kSide, Down::kFilters - 1);
            const int column = min(point % Across::kSide, Across::kFilters - 1);
            if (row * Across::kFilters + column == filter) at[count++] = {point, filter};
          }
        }
      }
    } kTerms;
    return kTerms.at[number];
  }

  // All parts but the last have whole vectors of channels.
  static Index depth(const ConvShape& shape) {
    const Extent parts = parts_of(shape);
    return (parts.h * parts.w - 1) * round_up(shape.in_channels, kLanes) + shape.in_channels;
  }
  static Index columns(const ConvShape& shape) { return shape.out_channels; }

  static Index block(Blocking blocking, Index, Index sharers) {
    return blocking == Blocking::kSmall   ? 18
           : blocking == Blocking::kLarge ? 48
                                          : max(96, 12 * sharers);
  }

  static void pack(const ConvShape& shape, Filters filters, Range outs, float* to, Index stride) {
    const bool dense =
        filters.w_stride * filters.w_stride == 1 && filters.h_stride == 3 * filters.w_stride;
    if (Down::kTaps == 3 && Across::kTaps == 3 && shape.filter.h == 3 && shape.filter.w == 3 &&
        dense)
      return pack_dense(shape.in_channels, filters, outs, to, stride);
    const Index channels = round_up(shape.in_channels, kLanes), across = parts_of(shape).w;
    for (Index at = 0, end = depth(shape), in = 0, index = 0; at < end; ++at) {
      const Extent first = {index / across * Down::kTaps, index % across * Across::kTaps};
      const Extent taps = {in < shape.in_channels ? shape.filter.h - first.h : 0,
                           shape.filter.w - first.w};
      const Index corner =
          in * filters.in_stride + first.h * filters.h_stride + first.w * filters.w_stride;
      to = pack_row(filters, corner, taps, outs, to, stride);
      if (++in == channels) in = 0, ++index;
    }
  }

  Winograd(const ConvShape& shape, const ConvOperands& operands)
      : shape_(shape),
        operands_(operands),
        reader_{{shape.batch, shape.output},
                {operands.input, operands.input_channels_last, operands.gather, shape.input,
                 shape.in_channels, shape.padding, operands.strides.input}} {}

  Index tiles() const { return reader_.tiling.count(); }
  Index chunks() const {
    return parts_of(shape_).h * parts_of(shape_).w * ceil_div(shape_.in_channels, kRunChannels);
  }

  void transform_inputs(Range tiles, Index chunk, Pixels<float> to, Index stride,
                        float* buffer) const {
    const Index each = ceil_div(shape_.in_channels, kRunChannels), index = chunk / each;
    Reader shifted = reader_;
    shifted.images.padding.h -= index / parts_of(shape_).w * Down::kTaps;
    shifted.images.padding.w -= index % parts_of(shape_).w * Across::kTaps;
    to.data += index * round_up(shape_.in_channels, kLanes);
    shifted.transform(tiles, chunk % each, to, stride, buffer);
  }

  void locate(Range tiles, Range outs, Destination& to) const {
    const Index row = shape_.output.w;
    reader_.tiling.for_each_run(tiles, [&](const Run& run) {
      const Index first = (run.image * shape_.output.h + run.y) * row + run.x;
      for (Index tile = 0; tile < run.tiles; ++tile)
        to.corners[run.first + tile] = first + tile * M;
    });
    for (; to.count < H * M; ++to.count)
      to.offsets[to.count] = {to.count / M * row + to.count % M, outs.begin};
  }

  void transform_outputs(Range tiles, Range outs, const float* products, Index stride,
                         float* buffer) const {
    reader_.tiling.for_each_run(
        tiles, [&](const Run& run) { write_run(run, outs, products, stride, buffer); });
  }

 protected:
  static Extent parts_of(const ConvShape& shape) {
    return {ceil_div(shape.filter.h, Down::kTaps), ceil_div(shape.filter.w, Across::kTaps)};
  }

  // 3x3 filters are first transposed in squares, which is far quicker than gathering each tap.
  static void pack_dense(Index depth, Filters filters, Range outs, float* to, Index stride) {
    constexpr Index kArea = 9, kIns = kLanes;
    alignas(64) float taps[kIns * kArea * kPanelWidth];
    const Index first = filters.w_stride < 0 ? kArea - 1 : 0, step = filters.w_stride * kPanelWidth;
    const Index together = filters.in_stride == kArea ? kIns : 1;
    for (Index in = 0; in < depth; in += together) {
      const Index count = min(together, depth - in);
      const float* from =
          filters.data - first + outs.begin * filters.out_stride + in * filters.in_stride;
      for (Index at = 0; together == 1 && in + 4 < depth && at < outs.size() * kArea;
           at += kLineFloats)
        __builtin_prefetch(from + 4 * filters.in_stride + at);
      transpose_block(from, filters.out_stride, taps, kPanelWidth, outs.size(), count * kArea);
      for (Index at = 0; at < count; ++at) {
        to = pack_row({taps, 1, 0, 3 * step, step}, (at * kArea + first) * kPanelWidth, {3, 3},
                      {0, outs.size()}, to, stride);
      }
    }
  }

  // One row of the packed filters, from the `taps` at `corner`. Gives the next row's place.
  static TORCHPLAN_INLINE float* pack_row(Filters filters, Index corner, Extent taps, Range outs,
                                          float* to, Index stride) {
    for (Index out = outs.begin; out < outs.end; out += kLanes, to += kLanes) {
      const auto step = [&](Extent taps, Index count) __attribute__((always_inline)) {
        Strided<float> points{to, stride};
        transform_tile<Down::filter, Across::filter>(
            [&](int row, int column) {
              if (row >= taps.h || column >= taps.w) return Vec{};
              const Index tap = corner + row * filters.h_stride + column * filters.w_stride;
              return gather(filters.data + (out * filters.out_stride + tap), filters.out_stride,
                            count);
            },
            [&](int, int, Vec value) { store(points.next(), value); });
      };
      const bool whole =
          outs.end - out >= kLanes && taps.h >= Down::kTaps && taps.w >= Across::kTaps;
      whole ? step({Down::kTaps, Across::kTaps}, kLanes) : step(taps, outs.end - out);
    }
    return to;
  }

  // A clamp is applied on the way out. Other steps, and NCHW, take a pass over a small window.
  void write_run(const Run& run, Range outs, const float* products, Index stride,
                 float* buffer) const {
    const Extent size = shape_.output;
    const Index plane = size.h * size.w;
    const Index depth =
        operands_.output_channels_last ? operands_.strides.output : shape_.out_channels;
    const Index rows = min(H, size.h - run.y), columns = min(run.tiles * M, size.w - run.x);
    const Index image = run.image * depth * plane;
    const Pointwise& epilogue = operands_.epilogue;
    const bool clamps = epilogue.activation == Activation::kClamp && !operands_.residual;
    const bool in_place = clamps && operands_.output_channels_last;
    const Window<float> window =
        in_place ? Window<float>{operands_.output + image + outs.begin, 0, 0, size.w * depth, depth}
                 : Window<float>{buffer, run.y, run.x, columns * kPanelWidth, kPanelWidth};

    for (Index out = 0; out < outs.size(); out += kLanes) {
      const Clamped finish = clamps ? Clamped(epilogue, outs.begin + out) : Clamped();
      const Index count = in_place ? outs.size() - out : kLanes;
      for (Index tile = 0; tile < run.tiles; ++tile) {
        const Extent valid = {rows, columns - tile * M};
        const float* from = products + (run.first + tile) * kPanelWidth + out;
        float* to = window.at(run.y, run.x + tile * M) + out;
        const auto step = [&](Extent valid, Index count) __attribute__((always_inline)) {
          transform_output_tile(from, stride, finish, to, window.row_stride, window.pixel_stride,
                                valid, count);
        };
        if (count < kLanes) {
          step(valid, count);
        } else if (valid.h < H || valid.w < M) {
          step(valid, kLanes);
        } else {
          step({H, M}, kLanes);
        }
      }
    }
    for (Index row = run.y; row < run.y + rows && !in_place; ++row) {
      float* from = window.at(row, run.x);
      const Index pixel = row * size.w + run.x;
      if (operands_.output_channels_last) {
        const Index at = run.image * plane + pixel;
        apply_step(epilogue, outs, columns, {from, kPanelWidth},
                   residual_at(operands_, at, outs.begin), output_at(operands_, at, outs.begin));
        continue;
      }
      if (!clamps)
        apply_step(epilogue, outs, columns, {from, kPanelWidth}, {}, {from, kPanelWidth});
      transpose_block(from, kPanelWidth, operands_.output + image + outs.begin * plane + pixel,
                      plane, columns, outs.size());
    }
  }

  static TORCHPLAN_INLINE void transform_output_tile(const float* from, Index stride,
                                                     const Clamped& finish, float* to,
                                                     Index row_stride, Index pixel_stride,
                                                     Extent valid, Index count) {
    // Reading the points in memory order makes the first pass run along rows, so the result
    // comes out transposed.
    Strided<const float> points{from, stride};
    transform_tile<Across::output, Down::output>(
        [&](int, int) { return load(points.next()); },
        [&](int column, int row, Vec value) {
          if (row < valid.h && column < valid.w) {
            store_up_to(to + row * row_stride + column * pixel_stride, finish(value), count);
          }
        });
  }

  const ConvShape& shape_;
  const ConvOperands& operands_;
  const Reader reader_;
};

}  // namespace torchplan::TORCHPLAN_ISA

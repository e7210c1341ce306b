#include "transpose.h"

#include "bands.h"
#include "kernels.h"
#include "lanes.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

TORCHPLAN_INLINE void transpose_corner(const float* from, Index from_stride, float* to,
                                       Index to_stride, Index rows, Index columns) {
  Vec square[kLanes];
  TORCHPLAN_UNROLL
  for (int r = 0; r < kLanes; ++r) {
    square[r] = r < rows ? load_up_to(from + r * from_stride, columns) : Vec{};
  }
  transpose_square(square);
  TORCHPLAN_UNROLL
  for (int c = 0; c < kLanes; ++c) {
    if (c < columns) store_up_to(to + c * to_stride, square[c], rows);
  }
}

}  // namespace

void transpose_block(const float* from, Index from_stride, float* to, Index to_stride, Index rows,
                     Index columns) {
  const auto weave_rows = [&](auto count) {
    const float* starts[decltype(count)::value];
    for (int row = 0; row < count.value; ++row) starts[row] = from + row * from_stride;
    weave(starts, to, columns);
  };
  const auto unweave_columns = [&](auto count) {
    unweave<decltype(count)::value>(from, to, to_stride, rows);
  };
  if (to_stride == rows && columns >= kLanes && if_thin(rows, weave_rows)) return;
  if (from_stride == columns && rows >= kLanes && if_thin(columns, unweave_columns)) return;

  // The last square of a row or column overlaps its neighbour rather than being cut short.
  const Index height = min(rows, kLanes), width = min(columns, kLanes);
  for (Index row = 0; row < rows; row += kLanes) {
    for (Index column = 0; column < columns; column += kLanes) {
      const Index r = min(row, rows - height), c = min(column, columns - width);
      const float* source = from + r * from_stride + c;
      float* target = to + c * to_stride + r;
      if (height == kLanes && width == kLanes) {
        transpose_corner(source, from_stride, target, to_stride, kLanes, kLanes);
      } else {
        transpose_corner(source, from_stride, target, to_stride, height, width);
      }
    }
  }
}

void transpose_axes(const Elementwise& copy, int axis, const float* from, float* to,
                    Threads threads) {
  const int inner = copy.axes - 1;
  const Index rows = copy.sizes[inner], columns = copy.sizes[axis];
  const Index from_stride = copy.left[inner], to_stride = copy.output[axis];
  Index batch = 1;
  for (int other = 0; other < inner; ++other) batch *= other == axis ? 1 : copy.sizes[other];

  constexpr Index kSide = 64;  // a square of source and target fits the first-level cache
  // A thin matrix gets longer pieces, so that each is still worth finding.
  const Index height = kSide * ceil_div(kSide, columns), width = kSide * ceil_div(kSide, rows);
  const Index down = ceil_div(rows, height), across = ceil_div(columns, width);
  for_each_band(threads, batch * down * across, 2 * batch * rows * columns, [&](Range band) {
    for (Index square = band.begin; square < band.end; ++square) {
      // Follow the long side, which is the pixels, so that each thread has a band of the image.
      const Index at = square % (down * across);
      const Range r = part({0, rows}, rows > columns ? at / across : at % down, down, kLanes);
      const Range c = part({0, columns}, rows > columns ? at % across : at / down, across, kLanes);
      const float* source = from + r.begin * from_stride + c.begin;
      float* target = to + c.begin * to_stride + r.begin;
      for (Index other = inner - 1, rest = square / (down * across); rest > 0; --other) {
        if (other == axis) continue;
        source += rest % copy.sizes[other] * copy.left[other];
        target += rest % copy.sizes[other] * copy.output[other];
        rest /= copy.sizes[other];
      }
      transpose_block(source, from_stride, target, to_stride, r.size(), c.size());
    }
  });
}

void transpose(const float* from, float* to, Index batch, Index rows, Index columns,
               Threads threads) {
  const Index image = rows * columns;
  const Elementwise plain = {Arithmetic::kCopy, 1, {batch * image}, {1}, {}, {1}};
  const Elementwise crossed = {Arithmetic::kCopy,   3,  {batch, columns, rows},
                               {image, 1, columns}, {}, {image, rows, 1}};
  elementwise(rows == 1 || columns == 1 ? plain : crossed, from, nullptr, to, threads);
}

}  // namespace torchplan::TORCHPLAN_ISA

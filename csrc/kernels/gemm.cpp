#include "gemm.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

TORCHPLAN_INLINE void multiply(Pixels<const float> a, Index down, Index rows, Pixels<const float> b,
                               Index columns, Index depth, Pixels<float> c, bool adds) {
  with_constant<kTileVecs>(
      ceil_div(columns, kLanes), [&](auto vectors) __attribute__((always_inline)) {
        while (rows > 0) {
          const Index height = next_group(rows, kTileRows);
          with_constant<kTileRows>(height, [&](auto constant) __attribute__((always_inline)) {
            RegisterTile<decltype(constant)::value, decltype(vectors)::value> tile;
            tile.accumulate(a, b, depth, down);
            if (adds) tile.add(c.data, c.stride);
            tile.write(c.data, c.stride);
          });
          a.data += height * down, c.data += height * c.stride, rows -= height;
        }
      });
}

}  // namespace

void multiply_transposed(Pixels<const float> a, Index rows, Pixels<const float> b, Index columns,
                         Index depth, Pixels<float> c, bool adds) {
  multiply(a, 1, rows, b, columns, depth, c, adds);
}

void multiply_rows(Pixels<const float> a, Index rows, Pixels<const float> b, Index columns,
                   Index depth, Pixels<float> c, bool adds) {
  multiply({a.data, 1}, a.stride, rows, b, columns, depth, c, adds);
}

}  // namespace torchplan::TORCHPLAN_ISA

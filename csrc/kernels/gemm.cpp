#include "gemm.h"

namespace torchplan::TORCHPLAN_ISA {

void multiply_transposed(Pixels<const float> a, Index rows, Pixels<const float> b, Index columns,
                         Index depth, Pixels<float> c, bool adds) {
  with_constant<kTileVecs>(ceil_div(columns, kLanes), [&](auto vectors) {
    while (rows > 0) {
      const Index height = next_group(rows, kTileRows);
      with_constant<kTileRows>(height, [&](auto constant) __attribute__((always_inline)) {
        RegisterTile<decltype(constant)::value, decltype(vectors)::value> tile;
        tile.accumulate(a, b, depth);
        if (adds) tile.add(c.data, c.stride);
        tile.write(c.data, c.stride);
      });
      a.data += height, c.data += height * c.stride, rows -= height;
    }
  });
}

}  // namespace torchplan::TORCHPLAN_ISA

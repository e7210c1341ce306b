// The one GEMM microkernel: C = A B on a tile of C that stays in registers.
//
// Rows of A are read in place, one broadcast at a time. B is a packed panel,
// [depth][Vecs * kLanes], with zeros in the columns that do not exist.
#pragma once

#include "loops.h"

namespace torchplan::TORCHPLAN_ISA {

constexpr int kPanelWidth = kTileVecs * kLanes;

// Walks the next panel while this one is multiplied. Weights are used once per call and arrive
// from memory, so their loads are spread over all the tiles that share a panel.
struct Lookahead {
  std::uintptr_t address;  // not a pointer: it runs past the end of the last panel
  Index step;

  Lookahead(const float* next_panel, Index width, Index tiles)
      : address(reinterpret_cast<std::uintptr_t>(next_panel)),
        step(ceil_div(width * sizeof(float), tiles)) {}

  template <int Vecs>
  TORCHPLAN_INLINE void advance() {
    const float* first = reinterpret_cast<const float*>(address);
    __builtin_prefetch(first, 0, 2);
    if (Vecs * kLanes > kLineFloats && __builtin_expect(step > kLineFloats * 4, false)) {
      TORCHPLAN_UNROLL
      for (int at = kLineFloats; at < Vecs * kLanes; at += kLineFloats)
        __builtin_prefetch(first + at, 0, 2);
    }
    address += step;
  }
};

template <int Rows, int Vecs>
struct RegisterTile {
  Vec sum[Rows][Vecs] = {};

  // Takes the columns `ks` of A, and gives the end of what it took of B. With `Together` at 2, even
  // lanes take one column and odd lanes the next.
  template <int Together = 1>
  TORCHPLAN_INLINE const float* accumulate(const float* const (&a)[Rows], Range ks, const float* b,
                                           Lookahead& lookahead) {
#pragma GCC unroll 2
    for (Index k = ks.begin; k < ks.end; k += Together) {
      lookahead.advance<Vecs>();
      Vec column[Vecs];
      TORCHPLAN_UNROLL
      for (int v = 0; v < Vecs; ++v, b += kLanes) column[v] = load(b);
      TORCHPLAN_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec factor = Together == 1 ? splat(a[r][k]) : splat_pair(a[r] + k);
        TORCHPLAN_UNROLL
        for (int v = 0; v < Vecs; ++v) add_product(sum[r][v], factor, column[v]);
      }
    }
    return b;
  }

  // The same where B is not packed. A's stride is from one k to the next, and `down` between rows.
  TORCHPLAN_INLINE void accumulate(Pixels<const float> a, Pixels<const float> b, Index depth,
                                   Index down = 1) {
#pragma GCC unroll 2
    for (Index k = 0; k < depth; ++k, a.data += a.stride, b.data += b.stride) {
      Vec column[Vecs];
      TORCHPLAN_UNROLL
      for (int v = 0; v < Vecs; ++v) column[v] = load(b.data + v * kLanes);
      TORCHPLAN_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec factor = splat(a.data[r * down]);
        TORCHPLAN_UNROLL
        for (int v = 0; v < Vecs; ++v) add_product(sum[r][v], factor, column[v]);
      }
    }
  }

  TORCHPLAN_INLINE void read(const float* c, Index stride) {
    TORCHPLAN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      TORCHPLAN_UNROLL
      for (int v = 0; v < Vecs; ++v) sum[r][v] = load(c + r * stride + v * kLanes);
    }
  }

  TORCHPLAN_INLINE void add(const float* c, Index stride) {
    TORCHPLAN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      TORCHPLAN_UNROLL
      for (int v = 0; v < Vecs; ++v) sum[r][v] += load(c + r * stride + v * kLanes);
    }
  }

  TORCHPLAN_INLINE void write(float* c, Index stride) const {
    TORCHPLAN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      TORCHPLAN_UNROLL
      for (int v = 0; v < Vecs; ++v) store(c + r * stride + v * kLanes, sum[r][v]);
    }
  }
};

// c[rows][Vecs * kLanes] = a[rows][depth] panel, where the next panel follows this one in memory.
template <int Vecs>
void multiply_panel(const float* a, Index a_stride, Index rows, const float* panel, Index depth,
                    float* c, Index c_stride) {
  Lookahead lookahead(panel + depth * Vecs * kLanes, Vecs * kLanes, ceil_div(rows, kTileRows));
  while (rows > 0) {
    const Index height = next_group(rows, kTileRows);
    with_constant<kTileRows>(height, [&](auto constant) __attribute__((always_inline)) {
      constexpr int kRows = decltype(constant)::value;
      const float* starts[kRows];
      TORCHPLAN_UNROLL
      for (int r = 0; r < kRows; ++r) starts[r] = a + r * a_stride;
      RegisterTile<kRows, Vecs> tile;
      tile.accumulate(starts, {0, depth}, panel, lookahead);
      tile.write(c, c_stride);
    });
    a += height * a_stride, c += height * c_stride, rows -= height;
  }
}

// c[rows][columns] = a[depth][rows]^T b[depth][columns], added to c if `adds`. There are at most
// kPanelWidth columns, and b and c have room for whole vectors.
void multiply_transposed(Pixels<const float> a, Index rows, Pixels<const float> b, Index columns,
                         Index depth, Pixels<float> c, bool adds);
// The same for a[rows][depth].
void multiply_rows(Pixels<const float> a, Index rows, Pixels<const float> b, Index columns,
                   Index depth, Pixels<float> c, bool adds);

}  // namespace torchplan::TORCHPLAN_ISA

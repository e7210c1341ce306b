// The steps of attention on a panel of queries, with one in each lane.
//
// Both products are transposed: scores^T = K Q^T, and sums^T = V^T weights^T. So keys and values
// are read as they lie, one broadcast at a time and at any depth, and the softmax never looks
// across lanes. Only the queries and the results are transposed, once each. Scores, like each part
// of a panel, are rows of kPanelWidth floats with a column for each query.
#pragma once

#include "attention.h"
#include "lanes.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

struct Panel {
  float *highest, *total;  // a row each: the highest score, and the sum of weights
  float* query;            // [depth], scaled, with zeros for missing queries
  float* sums;             // [value_depth]
  Range queries;
  Sight sight;
  bool started;  // `sums` holds something

  static Index size(const AttentionShape& shape) {
    return (2 + shape.depth + shape.value_depth) * kPanelWidth;
  }
  static Panel at(float* state, const AttentionShape& shape, Range queries, Sight sight) {
    float *query = state + 2 * kPanelWidth, *sums = query + shape.depth * kPanelWidth;
    return {state, state + kPanelWidth, query, sums, queries, sight, false};
  }
};

template <int Count, class Body>
TORCHPLAN_INLINE void unrolled(Body body) {
  TORCHPLAN_UNROLL
  for (int n = 0; n < Count; ++n) body(n);
}

// Transposes a matrix a square at a time. read(row, column, count) gives part of a row, and
// write(column, row, count, vector) takes part of a column. Lanes beyond the matrix are zero.
template <class Read, class Write>
TORCHPLAN_INLINE void transpose_with(Index rows, Index columns, Read read, Write write) {
  for (Index row = 0; row < rows; row += kLanes) {
    const auto turn = [&](Index column, Index height, Index width) __attribute__((always_inline)) {
      Vec square[kLanes];
      unrolled<kLanes>(
          [&](int n) { square[n] = n < height ? read(row + n, column, width) : Vec{}; });
      transpose_square(square);
      unrolled<kLanes>([&](int n) {
        if (n < width) write(column + n, row, height, square[n]);
      });
    };
    Index column = 0;
    for (; row + kLanes <= rows && column + kLanes <= columns; column += kLanes) {
      turn(column, kLanes, kLanes);
    }
    for (; column < columns; column += kLanes) turn(column, rows - row, columns - column);
  }
}

// `query` and `output` below start at the panel's first query.
__attribute__((flatten)) void begin(const AttentionShape shape, Pixels<const float> query,
                                    const Panel panel) {
  unrolled<kTileVecs>([&](int v) {
    store(panel.highest + v * kLanes, splat(kLowestScore)), store(panel.total + v * kLanes, Vec{});
  });
  const auto read = [&](Index row, Index at, Index count) {
    return load_up_to(query.data + row * query.stride + at, count) * shape.scale;
  };
  const auto write = [&](Index feature, Index at, Index, Vec x) {
    store(panel.query + feature * kPanelWidth + at, x);
  };
  transpose_with(panel.queries.size(), shape.depth, read, write);
}

__attribute__((flatten)) void finish(const AttentionShape shape, const Panel panel,
                                     Pixels<float> output) {
  for (Index at = 0; !panel.started && at < shape.value_depth * kPanelWidth; at += kLanes) {
    store(panel.sums + at, Vec{});
  }
  Vec shares[kTileVecs];
  unrolled<kTileVecs>([&](int v) { shares[v] = share_of(load(panel.total + v * kLanes)); });
  const auto read = [&](Index feature, Index at, Index) {
    return load(panel.sums + feature * kPanelWidth + at) * shares[at / kLanes];
  };
  const auto write = [&](Index row, Index at, Index count, Vec x) {
    store_up_to(output.data + row * output.stride + at, x, count);
  };
  transpose_with(shape.value_depth, panel.queries.size(), read, write);
}

// c[row] = c[row] * fading + the sum over k of a[row, k] b[k], where b and c are rows of a panel.
// Without `fading`, c is not read. In memory a's rows lie `stride` apart, or else its columns do.
template <int Vecs, bool ByColumns>
__attribute__((noinline)) void multiply(Pixels<const float> a, Index rows, const float* b,
                                        Index depth, const Vec* fading, float* c) {
  const Index row_step = ByColumns ? 1 : a.stride, k_step = ByColumns ? a.stride : 1;
  while (rows > 0) {
    // As next_group, but a shallow tile has no time for a division.
    const Index height = rows >= 2 * kTileRows ? kTileRows : rows > kTileRows ? rows / 2 : rows;
    with_constant<kTileRows>(height, [&](auto constant) __attribute__((always_inline)) {
      constexpr int kRows = decltype(constant)::value;
      RegisterTile<kRows, Vecs> tile;
      const float* factors = a.data;
#pragma GCC unroll 4
      for (const float* row = b; row != b + depth * kPanelWidth;
           row += kPanelWidth, factors += k_step) {
        Vec column[Vecs];
        TORCHPLAN_UNROLL
        for (int v = 0; v < Vecs; ++v) column[v] = load(row + v * kLanes);
        TORCHPLAN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Vec factor = splat(factors[r * row_step]);
          TORCHPLAN_UNROLL
          for (int v = 0; v < Vecs; ++v) add_product(tile.sum[r][v], factor, column[v]);
        }
      }
      if (ByColumns && fading) {
        TORCHPLAN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          TORCHPLAN_UNROLL
          for (int v = 0; v < Vecs; ++v)
            tile.sum[r][v] += fading[v] * load(c + r * kPanelWidth + v * kLanes);
        }
      }
      tile.write(c, kPanelWidth);
    });
    a.data += height * row_step, c += height * kPanelWidth, rows -= height;
  }
}

template <class Biases>
__attribute__((flatten)) void add_biases(Biases biases, Range queries, Range keys, float* scores) {
  const auto read = [&](Index row, Index at, Index count) {
    return biases(queries.begin + row, keys.begin + at, count);
  };
  const auto write = [&](Index key, Index at, Index, Vec bias) {
    float* score = scores + key * kPanelWidth + at;
    store(score, load(score) + bias);
  };
  transpose_with(queries.size(), keys.size(), read, write);
}

void hide_later_keys(Range queries, Range keys, float* scores) {
  for (Index key = keys.begin; key < keys.end; ++key, scores += kPanelWidth) {
    const Index earlier = min(key, queries.end) - queries.begin;  // queries that do not see it
    for (Index column = 0; column < earlier; column += kLanes) {
      const Vec hidden = first_lanes(splat(kHidden), earlier - column);
      store(scores + column, hidden == 0 ? load(scores + column) : hidden);
    }
  }
}

// Chains of operations that `weigh` runs side by side. The scores need that many spare rows.
constexpr int kChains = 4;

// Turns scores into weights, and gives the factor for the sums so far.
template <int Vecs>
__attribute__((noinline, flatten)) Abreast<Vecs> weigh(const Panel& panel, float* scores,
                                                       Index count) {
  constexpr int kRows = kChains / Vecs, kAll = kRows * Vecs;
  const auto at = [&](Index row, int n) {
    return scores + (row + n / Vecs) * kPanelWidth + n % Vecs * kLanes;
  };
  unrolled<kAll - Vecs>([&](int n) { store(at(count, n), splat(kHidden)); });

  Vec highest[kAll], total[Vecs] = {};
  unrolled<kAll>([&](int n) { highest[n] = load(panel.highest + n % Vecs * kLanes); });
  for (Index row = 0; row < count; row += kRows) {
    unrolled<kAll>([&](int n) { highest[n] = at_least(highest[n], load(at(row, n))); });
  }
  unrolled<kAll>([&](int n) { highest[n % Vecs] = at_least(highest[n % Vecs], highest[n]); });
  for (Index row = 0; row < count; row += kRows) {
    Abreast<kAll> x;
    unrolled<kAll>([&](int n) { x.at[n] = load(at(row, n)) - highest[n % Vecs]; });
    x = weight_of(x);
    unrolled<kAll>([&](int n) { store(at(row, n), x.at[n]), total[n % Vecs] += x.at[n]; });
  }

  Abreast<Vecs> fading;
  unrolled<Vecs>([&](int v) { fading.at[v] = load(panel.highest + v * kLanes) - highest[v]; });
  fading = weight_of(fading);
  unrolled<Vecs>([&](int v) {
    store(panel.highest + v * kLanes, highest[v]);
    store(panel.total + v * kLanes, load(panel.total + v * kLanes) * fading.at[v] + total[v]);
  });
  return fading;
}

}  // namespace
}  // namespace torchplan::TORCHPLAN_ISA

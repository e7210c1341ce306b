// Attention for many queries, with one in each lane.
//
// Both products are transposed: scores^T = K Q^T, and sums^T = V^T weights^T. So keys and values
// are read as they lie, one broadcast at a time and at any depth, and the softmax never looks
// across lanes. Only the queries and the results are transposed, once each.
#include "attention.h"
#include "lanes.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

// A panel meets this many keys at a time, so that their scores stay in the first cache. Blocks
// start at its multiples, so the bits do not depend on how panels are shared out.
constexpr Index kKeyBlock = kPanelWidth > 16 ? 64 : 128;
// The panels of a task take turns on each block. From kCopyPanels on, it pays to copy the block
// first: rows of a wide buffer crowd into few cache sets.
constexpr Index kMostPanels = 256 / kPanelWidth, kCopyPanels = kMostPanels / 2;

// A panel's state. Each part is rows of kPanelWidth floats, with a column for each query.
struct Panel {
  float *highest, *total;  // a row each: the highest score, and the sum of weights
  float* query;            // [depth], scaled, with zeros for missing queries
  float* sums;             // [value_depth]
  Range queries;
  Sight sight;
  bool started;  // `sums` holds something

  static Index size(const AttentionShape& shape) {
    return (2 + round_up(shape.depth, kLanes) + shape.value_depth) * kPanelWidth;
  }
};

template <class Body>
TORCHPLAN_INLINE void for_each_lane(Body body) {
  TORCHPLAN_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) body(lane);
}

// Calls body(height, at, count) for the squares along up to kLanes rows. Whole ones get constants.
template <class Body>
TORCHPLAN_INLINE void for_each_square(Index rows, Index columns, Body body) {
  Index at = 0;
  for (; rows >= kLanes && at + kLanes <= columns; at += kLanes) body(kLanes, at, kLanes);
  for (; at < columns; at += kLanes) body(rows, at, columns - at);
}

void begin(const AttentionShape shape, Pixels<const float> query, const Panel panel) {
  for (Index column = 0; column < panel.queries.size(); column += kLanes) {
    store(panel.highest + column, splat(kLowestScore));
    store(panel.total + column, Vec{});
    const Index first = panel.queries.begin + column, rows = panel.queries.end - first;
    for_each_square(
        rows, shape.depth, [&](Index height, Index at, Index count) __attribute__((always_inline)) {
          Vec square[kLanes];
          Strided from{query.data + first * query.stride + at, query.stride};
          for_each_lane([&](int lane) {
            square[lane] = lane < height ? load_up_to(from.next(), count) * shape.scale : Vec{};
          });
          transpose_square(square);
          for_each_lane([&](int lane) {
            store(panel.query + (at + lane) * kPanelWidth + column, square[lane]);
          });
        });
  }
}

void finish(const AttentionShape shape, const Panel panel, Pixels<float> output) {
  for (Index at = 0; !panel.started && at < shape.value_depth * kPanelWidth; at += kLanes) {
    store(panel.sums + at, Vec{});
  }
  for (Index column = 0; column < panel.queries.size(); column += kLanes) {
    const Vec share = share_of(load(panel.total + column));
    const Index first = panel.queries.begin + column, rows = panel.queries.end - first;
    for_each_square(rows, shape.value_depth,
                    [&](Index height, Index at, Index count) __attribute__((always_inline)) {
                      Vec square[kLanes];
                      for_each_lane([&](int lane) {
                        const float* sums = panel.sums + (at + lane) * kPanelWidth + column;
                        square[lane] = lane < count ? load(sums) * share : Vec{};
                      });
                      transpose_square(square);
                      Strided to{output.data + first * output.stride + at, output.stride};
                      for_each_lane([&](int lane) {
                        if (lane < height) store_up_to(to.next(), square[lane], count);
                      });
                    });
  }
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
TORCHPLAN_INLINE void add_biases(Biases biases, Range queries, Range keys, float* scores) {
  for (Index column = 0; column < queries.size(); column += kLanes) {
    const Index first = queries.begin + column;
    for_each_square(queries.end - first, keys.size(),
                    [&](Index height, Index at, Index count) __attribute__((always_inline)) {
                      Vec square[kLanes];
                      for_each_lane([&](int lane) {
                        square[lane] =
                            lane < height ? biases(first + lane, keys.begin + at, count) : Vec{};
                      });
                      transpose_square(square);
                      for_each_lane([&](int lane) {
                        float* row = scores + (at + lane) * kPanelWidth + column;
                        if (lane < count) store(row, load(row) + square[lane]);
                      });
                    });
  }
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

// Turns scores into weights, and gives the factor for the sums so far.
template <int Vecs>
__attribute__((noinline)) Abreast<Vecs> weigh(const Panel& panel, float* scores, Index count) {
  constexpr int kRows = Vecs > 2 ? 1 : 4 / Vecs;  // at once, for four chains of operations
  const auto for_each_of = [&](int rows, Index first, auto body) __attribute__((always_inline)) {
    TORCHPLAN_UNROLL
    for (int n = 0; n < rows * Vecs; ++n) {
      body(n, scores + (first + n / Vecs) * kPanelWidth + n % Vecs * kLanes);
    }
  };
  for_each_of(kRows - 1, count, [](int, float* at) { store(at, splat(kHidden)); });

  Abreast<kRows * Vecs> highest, total = {};
  for_each_of(kRows, 0,
              [&](int n, float*) { highest.at[n] = load(panel.highest + n % Vecs * kLanes); });
  for (Index row = 0; row < count; row += kRows) {
    for_each_of(kRows, row,
                [&](int n, float* at) { highest.at[n] = at_least(highest.at[n], load(at)); });
  }
  for_each_of(kRows, 0, [&](int n, float*) {
    highest.at[n % Vecs] = at_least(highest.at[n % Vecs], highest.at[n]);
  });
  for (Index row = 0; row < count; row += kRows) {
    Abreast<kRows * Vecs> x;
    for_each_of(kRows, row, [&](int n, float* at) { x.at[n] = load(at) - highest.at[n % Vecs]; });
    x = weight_of(x);
    for_each_of(kRows, row,
                [&](int n, float* at) { store(at, x.at[n]), total.at[n % Vecs] += x.at[n]; });
  }

  Abreast<Vecs> fading;
  for_each_of(1, 0, [&](int v, float*) {
    fading.at[v] = load(panel.highest + v * kLanes) - highest.at[v];
  });
  fading = weight_of(fading);
  for_each_of(1, 0, [&](int v, float*) {
    store(panel.highest + v * kLanes, highest.at[v]);
    store(panel.total + v * kLanes, load(panel.total + v * kLanes) * fading.at[v] + total.at[v]);
  });
  return fading;
}

Pixels<const float> copied(Pixels<const float> from, Index rows, Index width, float* to) {
  const Index stride = stagger(width);
  for (Index row = 0; row < rows; ++row) {
    for_each_vector(width, [&](Index at, Index count) __attribute__((always_inline)) {
      store(to + row * stride + at, load_up_to(from.data + row * from.stride + at, count));
    });
  }
  return {to, stride};
}

// Some panels of one head.
class Task {
 public:
  // The scores, with spare rows for `weigh`; a block of keys and of values; the panels.
  static constexpr Index kScoresSize = (kKeyBlock + 4) * kPanelWidth;
  static Index copies_size(const AttentionShape& shape, Index panels) {
    return panels < kCopyPanels ? 0
                                : kKeyBlock * (stagger(shape.depth) + stagger(shape.value_depth));
  }
  static Index workspace_size(const AttentionShape& shape) {
    const Index panels = min(ceil_div(shape.queries, kPanelWidth), kMostPanels);
    return kScoresSize + copies_size(shape, panels) + panels * Panel::size(shape);
  }

  const AttentionShape& shape;
  const AttentionOperands& operands;
  const Mask& mask;
  const Index batch, head;
  float* const scores;  // the start of the worker's workspace

  void run(Range which) const {
    const Index count = which.size(), key_head = head / (shape.heads / shape.key_heads);
    float* const copies = scores + kScoresSize;
    Panel panels[kMostPanels];
    Range seen = {shape.keys, 0};
    for (Index p = 0; p < count; ++p) {
      float* state = copies + copies_size(shape, count) + p * Panel::size(shape);
      panels[p] = {state,
                   state + kPanelWidth,
                   state + 2 * kPanelWidth,
                   state + (2 + round_up(shape.depth, kLanes)) * kPanelWidth,
                   piece({0, shape.queries}, which.begin + p, kPanelWidth),
                   mask.sight(batch, head, which.begin + p),
                   false};
      begin(shape, rows_of(operands.query, batch, head), panels[p]);
      const Range own = panels[p].sight.seen;
      if (own.size()) seen = {min(seen.begin, own.begin), max(seen.end, own.end)};
    }

    for (Index start = seen.begin / kKeyBlock * kKeyBlock; start < seen.end; start += kKeyBlock) {
      const Range block = overlap(seen, {start, start + kKeyBlock});
      Pixels<const float> key = rows_of(operands.key, batch, key_head, block.begin);
      Pixels<const float> value = rows_of(operands.value, batch, key_head, block.begin);
      if (count >= kCopyPanels) {
        key = copied(key, block.size(), shape.depth, copies);
        value = copied(value, block.size(), shape.value_depth, copies + kKeyBlock * key.stride);
      }
      for (Panel* panel = panels; panel < panels + count; ++panel) {
        const Range keys = overlap(block, panel->sight.seen);
        if (keys.size() <= 0 || mask.empties(batch, head, panel->queries, keys, panel->sight))
          continue;
        const Index skipped = keys.begin - block.begin;
        meet(*panel, keys, {key.data + skipped * key.stride, key.stride},
             {value.data + skipped * value.stride, value.stride});
        panel->started = true;
      }
    }
    for (Index p = 0; p < count; ++p)
      finish(shape, panels[p], rows_of(operands.output, batch, head));
  }

 private:
  void meet(const Panel& panel, Range keys, Pixels<const float> key,
            Pixels<const float> value) const {
    with_constant<kTileVecs>(ceil_div(panel.queries.size(), kLanes), [&](auto vectors) {
      constexpr int kVecs = decltype(vectors)::value;
      multiply<kVecs, false>(key, keys.size(), panel.query, shape.depth, nullptr, scores);
      Range clear = overlap(keys, panel.sight.clear);
      if (clear.size() <= 0) clear = {keys.end, keys.end};
      apply_mask(panel.queries, {keys.begin, clear.begin}, scores);
      apply_mask(panel.queries, {clear.end, keys.end},
                 scores + (clear.end - keys.begin) * kPanelWidth);
      const Abreast<kVecs> fading = weigh<kVecs>(panel, scores, keys.size());
      multiply<kVecs, true>(value, shape.value_depth, scores, keys.size(),
                            panel.started ? fading.at : nullptr, panel.sums);
    });
  }

  __attribute__((noinline)) void apply_mask(Range queries, Range keys, float* rows) const {
    if (!keys.size()) return;
    mask.with_biases(batch, head, [&](auto biases) { add_biases(biases, queries, keys, rows); });
    if (shape.causal) hide_later_keys(queries, keys, rows);
  }
};

Index workspace_size(const AttentionShape& shape, int threads) {
  return threads * round_up(Task::workspace_size(shape), kLineFloats);
}

void run(const AttentionShape& shape, const AttentionOperands& operands, const Mask& mask,
         float* workspace, Threads threads) {
  const Index heads = shape.batch * shape.heads, panels = ceil_div(shape.queries, kPanelWidth);
  threads = worth(threads, heads * shape.queries * shape.keys * (shape.depth + shape.value_depth));
  // Several tasks for each thread, so that all finish together.
  const Index parts =
      clamp(ceil_div(6 * threads.count, heads), ceil_div(panels, kMostPanels), panels);
  const Index room = workspace_size(shape, 1);
  for_each_task(threads, heads * parts, [&](Index task, Index worker) {
    const Index head = task / parts;
    // Later queries see more keys, so they go first.
    Task{shape, operands, mask, head / shape.heads, head % shape.heads, workspace + worker * room}
        .run(part({0, panels}, parts - 1 - task % parts, parts));
  });
}

}  // namespace

const AttentionPath kManyQueries = {workspace_size, run};

}  // namespace torchplan::TORCHPLAN_ISA

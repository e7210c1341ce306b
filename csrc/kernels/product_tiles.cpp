// Every sum runs through the in channels in order, so its bits depend neither on the tile that it
// is in nor on the form of the weights.
#include "product.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

using Sign = Factor::Sign;

constexpr int kStride = 4;  // in channels from one round of prefetches to the next
constexpr int kFirstCache = 3, kSecondCache = 2;

template <int Floats, int Cache>
TORCHPLAN_INLINE void fetch(std::uintptr_t address) {
  TORCHPLAN_UNROLL
  for (int at = 0; at < Floats; at += kLineFloats)
    __builtin_prefetch(reinterpret_cast<const void*>(address + at * sizeof(float)), 0, Cache);
}

// Calls step(k) for each in channel, and between(k) once in each stride.
template <class Step, class Between>
TORCHPLAN_INLINE void for_each_channel(Index depth, Step step, Between between) {
  Index k = 0;
  for (; k + kStride <= depth; k += kStride) {
    between(k);
    TORCHPLAN_UNROLL
    for (int more = 0; more < kStride; ++more) step(k + more);
  }
#pragma GCC unroll 1
  for (; k < depth; ++k) step(k);
}

// Takes the `first` of the strip's panels, and others that are `gap` apart.
template <Form Kind, int Rows>
void thin_tile(const Strip& strip, Index first, Index gap, Pixels<float> sums) {
  constexpr int kPanels = panels_abreast(Rows), kRow = row_floats(Kind);
  const Pixels<const float> inputs = strip.inputs(0);
  const float* panels[kPanels];
  for (int p = 0; p < kPanels; ++p)
    panels[p] = strip.packed().at(min(strip.panels.begin + first + p * gap, strip.panels.end - 1));
  RegisterTile<Rows, kPanels * kTileVecs> tile;
  const auto step = [&](Index k) __attribute__((always_inline)) {
    TORCHPLAN_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      Vec row[kTileVecs];
      read_row<Kind>(panels[p] + k * kRow, row);
      TORCHPLAN_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec input = splat(inputs.data[r * inputs.stride + k]);
        TORCHPLAN_UNROLL
        for (int v = 0; v < kTileVecs; ++v)
          add_product(tile.sum[r][p * kTileVecs + v], input, row[v]);
      }
    }
  };
  for_each_channel(strip.depth(), step, [&](Index k) __attribute__((always_inline)) {
    // This gains 15% on 16-bit weights, and loses 5% on floats, which the processor fetches in
    // time.
    constexpr Index kDistance = 128;
    if (Kind == Form::kFloat) return;
    TORCHPLAN_UNROLL
    for (const float* panel : panels)
      fetch<kStride * kRow, kFirstCache>(std::uintptr_t(panel + k * kRow) + 4 * kDistance);
  });
  TORCHPLAN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    TORCHPLAN_UNROLL
    for (int v = 0; v < kPanels * kTileVecs; ++v) {
      const Index out = (first + v / kTileVecs * gap) * kPanelWidth + v % kTileVecs * kLanes;
      store(from_pixel(sums, r, out).data, tile.sum[r][v]);
    }
  }
}

// How far a pass has got.
struct Progress {
  Factor factor;
  Index row;
  std::uintptr_t next_weights;
  Index pace;  // their bytes for each stride
  Index part;  // or if this is not 0, those of each of kStride parts of so many bytes
};

template <int Rows, Form Kind, bool Forms, Sign Second>
TORCHPLAN_INLINE void accumulate(RegisterTile<Rows, kTileVecs>& tile, const Pass& pass,
                                 Progress& progress) {
  constexpr int kRow = row_floats(Kind);
  const auto [inputs, stride] = pass.inputs;
  const float* rows[Rows];
  TORCHPLAN_UNROLL
  for (int r = 0; r < Rows; ++r) rows[r] = inputs + (progress.row + r) * stride;
  const float *first = progress.factor.first, *second = progress.factor.second;
  float* formed = pass.formed;
  const auto step = [&](Index k) __attribute__((always_inline)) {
    Vec row[kTileVecs], other[kTileVecs];
    read_row<Kind>(first, row), first += kRow;
    if constexpr (Second != Sign::kNone) read_row<Kind>(second, other), second += kRow;
    TORCHPLAN_UNROLL
    for (int v = 0; Forms && v < kTileVecs; ++v, formed += kLanes) {
      if constexpr (Second == Sign::kPlus) row[v] += other[v];
      if constexpr (Second == Sign::kMinus) row[v] -= other[v];
      store(formed, row[v]);
    }
    TORCHPLAN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec input = splat(rows[r][k]);
      TORCHPLAN_UNROLL
      for (int v = 0; v < kTileVecs; ++v) add_product(tile.sum[r][v], input, row[v]);
    }
  };
  // The next tile's rows are fetched as if they were dense.
  const float* next_rows = inputs + min(progress.row + Rows, pass.input_rows - Rows) * stride;
  std::uintptr_t next_weights = progress.next_weights;
  const Index pace = progress.pace, part = progress.part;
  for_each_channel(pass.depth, step, [&](Index) __attribute__((always_inline)) {
    if (__builtin_expect(part, 0)) {
      TORCHPLAN_UNROLL
      for (int at = 0; at < kStride; ++at) fetch<kRow, kSecondCache>(next_weights + at * part);
    } else {
      fetch<kLineFloats, kSecondCache>(next_weights);
    }
    fetch<kStride * Rows, kSecondCache>(std::uintptr_t(next_rows));
    next_weights += pace, next_rows += kStride * Rows;
  });
  progress.next_weights = next_weights;
}

// Tiles of one height. If they are the kind that `Forms` the factor, there is just one.
template <int Rows, Form Kind, bool Forms = false, Sign Second = Sign::kNone>
__attribute__((noinline)) void multiply_tiles(const Pass& pass, Index count, Progress& progress) {
  const Strip* strip = pass.strip;
  const Index last_lanes = pass.outs.size() - (kPanelWidth - kLanes);
  // Only the tiles that do most of the work are worth the code.
  const bool in_registers =
      Kind == Form::kFloat && !Forms && strip && strip->finishes_in_registers() && last_lanes > 0;
  for (; count > 0; --count, progress.row += Rows) {
    if (pass.residual.data) prefetch<Rows, kPanelWidth>(from_pixel(pass.residual, progress.row));
    if (pass.output.data) prefetch<Rows, kPanelWidth>(from_pixel(pass.output, progress.row));
    float* sums = pass.sums + (strip ? 0 : progress.row * kPanelWidth);
    RegisterTile<Rows, kTileVecs> tile;
    if (pass.adds) tile.read(sums, kPanelWidth);
    accumulate<Rows, Kind, Forms, Second>(tile, pass, progress);
    const Index row = strip ? strip->rows.begin + progress.row : 0, out = pass.outs.begin;
    if (in_registers) {
      finish_tile(tile.sum, strip->operands.epilogue, out, Lanes(last_lanes),
                  residual_at(strip->operands, row, out), output_at(strip->operands, row, out));
    } else {
      tile.write(sums, kPanelWidth);
      if (strip) strip->finish({row, row + Rows}, pass.outs, {sums, kPanelWidth});
    }
  }
}

void form_factor(const Pass& pass, Progress& progress) {
  with_form(pass.factor.form, [&](auto form) {
    with_constant<3>(int(pass.factor.sign) + 1, [&](auto sign) {
      multiply_tiles<kTileRows, Form(form.value - 1), true, Sign(sign.value - 1)>(pass, 1,
                                                                                  progress);
    });
  });
  progress.factor = {Form::kFloat, pass.formed};
}

}  // namespace

void multiply(const Pass& pass) {
  Index tiles = ceil_div(pass.rows, kTileRows);
  // Few rows wait for memory, which is faster in several streams.
  const Index bytes = pass.next_floats * sizeof(float),
              pace = ceil_div(bytes * kStride, tiles * pass.depth);
  Progress progress = {pass.factor, 0, std::uintptr_t(pass.next_weights), pace, 0};
  if (pace > kLineFloats * Index(sizeof(float)))
    progress.pace = ceil_div(pace, kStride), progress.part = bytes / kStride;
  const bool is_ready = pass.factor.form == Form::kFloat && pass.factor.sign == Sign::kNone;
  if (!is_ready && pass.rows >= kFewestFormingRows) form_factor(pass, progress), --tiles;
  // The first tiles are one row taller than the others.
  for (Index count; tiles > 0; tiles -= count) {
    const Index left = pass.rows - progress.row, height = ceil_div(left, tiles);
    count = left - tiles * (height - 1);
    with_form(progress.factor.form, [&](auto form) {
      with_constant<kTileRows - kMostThinRows>(height - kMostThinRows, [&](auto extra) {
        multiply_tiles<kMostThinRows + extra.value, Form(form.value - 1)>(pass, count, progress);
      });
    });
  }
}

// Each of the panels abreast goes on where the last tile's ended, so memory is read in a few long
// streams.
void multiply_thin(const Strip& strip, Scratch scratch) {
  const Index rows = strip.rows.size(), gap = ceil_div(strip.panels.size(), panels_abreast(rows));
  const Pixels<float> sums = {scratch.floats, kMostThinPanels * kPanelWidth};
  with_form(strip.packed().form(), [&](auto form) {
    with_constant<kMostThinRows>(rows, [&](auto height) {
      for (Index first = 0; first < gap; ++first)
        thin_tile<Form(form.value - 1), height.value>(strip, first, gap, sums);
    });
  });
  strip.finish(strip.rows, strip.outs, sums);
}

}  // namespace torchplan::TORCHPLAN_ISA

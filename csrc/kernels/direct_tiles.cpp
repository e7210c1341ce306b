// Direct convolution's arithmetic: a panel of filters on the runs of tiles that a block lists.
#include "direct.h"
#include "lanes.h"
#include "pointwise.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

constexpr Index kWaitingRows = 24;  // whose sums `apply_step` takes from the first cache together

// A paired tile's sums, with an output channel to each lane.
template <int Rows, int Vecs>
TORCHPLAN_INLINE auto folded(const RegisterTile<Rows, Vecs>& tile) {
  RegisterTile<Rows, (Vecs + 1) / 2> result;
  TORCHPLAN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    TORCHPLAN_UNROLL
    for (int v = 0; v < Vecs; v += 2) {
      result.sum[r][v / 2] =
          pair_sums(tile.sum[r][v], tile.sum[r][min(v + 1, Vecs - 1)], kEveryLane);
    }
  }
  return result;
}

}  // namespace

TORCHPLAN_INLINE Pixels<const float> Direct::residual_of(const Run& run, const Panel& panel) const {
  return {residual_at(operands_, run.output, panel.outs.begin).data,
          operands_.strides.residual * spacing_.pixel};
}

TORCHPLAN_INLINE Pixels<float> Direct::output_of(const Run& run, const Panel& panel) const {
  return {output_at(operands_, run.output, panel.outs.begin).data,
          operands_.strides.output * spacing_.pixel};
}

template <int Rows, int Vecs, int Together>
__attribute__((noinline)) void Direct::multiply_run(Pass& pass, const Run& run) const {
  constexpr int kWidth = Vecs * kLanes / Together;
  const Range outs = pass.panel.outs, depths = pass.depths;
  const float* const filters = operands_.packed + pass.panel.offset + depths.begin * kWidth;
  const float* const filters_end = filters + depths.size() * kWidth;
  const bool resumes = depths.begin > 0, ends = depths.end == panels_.depth;
  const bool finishes = ends && operands_.output_channels_last;
  const Pointwise step = operands_.epilogue;
  const bool in_registers = finishes && fits_in_registers(step);
  const Lanes last((outs.size() - 1) % kLanes + 1);
  const Index length = run.by_rows ? depth_ * shape_.filter.w : depth_;
  const Index first_tap = resumes ? depths.begin / length : 0;
  const Index skipped = depths.begin - first_tap * length;
  Pixels<const float> residual = residual_of(run, pass.panel);
  Pixels<float> output = output_of(run, pass.panel);
  Lookahead lookahead = pass.lookahead;
  float* sums = pass.sums;
  Index waiting = 0, origin = pass.panel.group * depth_;
  for (Index left = run.tiles; left > 0; --left, origin += run.step) {
    if (finishes) {  // these lines have the whole product's time to arrive
      prefetch<Rows, kWidth>(from_pixel(output, waiting));
      if (residual.data) prefetch<Rows, kWidth>(from_pixel(residual, waiting));
    }
    float* const own = sums + waiting * kPanelWidth;
    RegisterTile<Rows, Vecs> tile;
    if (resumes) tile.read(own, kPanelWidth);
    const float* const* table = pass.table + first_tap * kTileRows;
    Index begin = origin + skipped;
    for (const float* b = filters; b != filters_end; begin = origin, table += kTileRows) {
      const float* starts[Rows];
      TORCHPLAN_UNROLL
      for (int r = 0; r < Rows; ++r) starts[r] = table[r];
      const Index end = min(origin + length, begin + std::size_t(filters_end - b) / kWidth);
      b = tile.template accumulate<Together>(starts, {begin, end}, b, lookahead);
    }
    const auto finish = [&](auto&& tile) __attribute__((always_inline)) {
      in_registers ? finish_tile(tile.sum, step, outs.begin, last, residual, output)
                   : tile.write(own, kPanelWidth);
    };
    if constexpr (Together == 1) {
      finish(tile);
    } else {
      ends ? finish(folded(tile)) : tile.write(own, kPanelWidth);
    }
    waiting += Rows;
    if (finishes && !in_registers) {
      if (waiting < kWaitingRows && left > 1) continue;
      apply_step(step, outs, waiting, {sums, kPanelWidth}, residual, output);
    }
    if (resumes || !finishes) sums += waiting * kPanelWidth;
    residual = from_pixel(residual, waiting), output.data += waiting * output.stride, waiting = 0;
  }
  pass.lookahead.address = lookahead.address, pass.sums = sums;
}

// Tiles are of full height here: the table has valid pointers for the rows that do not exist.
void Direct::multiply_groups(Pass& pass, const Run& run) const {
  const Panel& panel = pass.panel;
  const Index depth = depth_, width = panel.width;
  const float *const *const first = pass.table, *const *const end = first + taps_ * kTileRows;
  for (Index index = 0; index < run.tiles; ++index) {
    const Index corner = index * run.step + panel.outs.begin;
    // A panel reads a line here and there, so the next one's are fetched for it.
    for (int r = 0; r < kTileRows; ++r)
      __builtin_prefetch(first[taps_ / 2 * kTileRows + r] + corner + width, 0, 2);
    if (operands_.output_channels_last)
      prefetch<kTileRows, kPanelWidth>(from_pixel(output_of(run, panel), index * run.height));
    for (Index at = 0; at < width; at += kLanes) {
      const Lanes lanes(panel.outs.size() - at);
      float* const sums = pass.sums + at;
      for (Index k = 0; k < depth; k += kTileVecs) {
        RegisterTile<kTileRows, kTileVecs> tile;
        const float* filters = operands_.packed + panel.offset + k * width + at;
        for (auto* table = first; table != end; table += kTileRows, filters += depth * width) {
          Vec column[kTileVecs];
          TORCHPLAN_UNROLL
          for (int v = 0; v < kTileVecs; ++v) column[v] = load(filters + v * width);
          TORCHPLAN_UNROLL
          for (int r = 0; r < kTileRows; ++r) {
            const Vec inputs = lanes.read(table[r] + corner + at);
            TORCHPLAN_UNROLL
            for (int v = 0; v < kTileVecs; ++v) add_product(tile.sum[r][v], inputs, column[v]);
          }
        }
        TORCHPLAN_UNROLL
        for (int r = 0; r < kTileRows; ++r) {
          Vec sum = tile.sum[r][0];
          TORCHPLAN_UNROLL
          for (int v = 1; v < kTileVecs; ++v) sum += flipped(tile.sum[r][v], v, kEveryLane);
          float* to = sums + r * kPanelWidth;
          store(to, k ? load(to) + flipped(sum, k, kEveryLane) : sum);
        }
      }
    }
    if (operands_.output_channels_last) {
      apply_step(operands_.epilogue, panel.outs, run.height, {pass.sums, kPanelWidth},
                 from_pixel(residual_of(run, panel), index * run.height),
                 from_pixel(output_of(run, panel), index * run.height));
    } else {
      pass.sums += run.height * kPanelWidth;
    }
  }
}

void Direct::multiply(const Panel& panel, Index pixels, Span upcoming,
                      const Scratch& scratch) const {
  // A deep panel is taken in parts, which leave the inputs in the cache. Sums go on in order.
  const Index parts =
      panel.form == Form::kGroups ? 1 : 8 * panels_.depth * panel.width / caches().second + 1;
  const Index width = panel.form == Form::kPaired ? 2 * panel.width : panel.width;
  for (Index at = 0; at < parts; ++at) {
    const Range depths = part({0, panels_.depth}, at, parts, kLineFloats);
    const float* next = operands_.packed + panel.offset + depths.end * panel.width;
    const Index tiles = ceil_div(pixels, kTileRows), rows = panels_.depth * panel.width / width;
    const Lookahead lookahead =
        upcoming.floats ? Lookahead(upcoming.data, ceil_div(upcoming.floats, rows), tiles)
                        : Lookahead(next, width, tiles);
    Pass pass = {panel, depths, lookahead, scratch.table, scratch.sums};
    for (const Run* run = scratch.runs; run->tiles; ++run, pass.table += taps_ * kTileRows) {
      if (panel.form == Form::kGroups) {
        multiply_groups(pass, *run);
        continue;
      }
      with_constant<kTileRows>(run->height, [&](auto rows) {
        constexpr int kRows = decltype(rows)::value;
        if (panel.form == Form::kPaired) {
          with_constant<max(kTileVecs - 1, 2)>(width / kLanes, [&](auto vectors) {
            multiply_run<kRows, vectors.value, 2>(pass, *run);
          });
        } else {
          with_constant<kTileVecs>(width / kLanes, [&](auto vectors) {
            multiply_run<kRows, vectors.value, 1>(pass, *run);
          });
        }
      });
    }
  }
}

}  // namespace torchplan::TORCHPLAN_ISA

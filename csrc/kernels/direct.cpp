#include "direct.h"

#include "kernels.h"
#include "pointwise.h"
#include "transpose.h"

namespace torchplan::TORCHPLAN_ISA {

Index Direct::packed_size(const ConvShape& shape) {
  return shape.filter.h * shape.filter.w * shape.in_channels *
         round_up(shape.out_channels / shape.groups, kLanes);
}

void Direct::pack(const ConvShape& shape, Filters filters, float* packed, Threads threads) {
  pack_groups(shape, filters, shape.out_channels / shape.groups * filters.out_stride, packed,
              threads);
}

void Direct::pack_groups(const ConvShape& shape, Filters filters, Index group_stride, float* packed,
                         Threads threads) {
  const Direct plan(shape, {kTileRows, false}, {}, {}, 1);
  for_each_task(threads, plan.panels_, [&](Index index, Index) {
    const Panel panel = plan.panel(index);
    const float* first = filters.data + index / plan.group_panels_ * group_stride +
                         panel.outs.begin % plan.group_outs_ * filters.out_stride;
    float* to = packed + panel.offset;
    for (Index tap = 0; tap < plan.taps_; ++tap) {
      const float* from =
          first + tap / shape.filter.w * filters.h_stride + tap % shape.filter.w * filters.w_stride;
      for (Index in = 0; in < plan.depth_; ++in, from += filters.in_stride) {
        for (Index out = 0; out < panel.outs.size(); out += kLanes, to += kLanes) {
          store(to, gather(from + out * filters.out_stride, filters.out_stride,
                           panel.outs.size() - out));
        }
      }
    }
  });
}

Index Direct::workspace_size(const ConvShape& shape, Schedule schedule, int threads) {
  const Direct plan(shape, schedule, {}, {}, threads);
  return plan.zero_floats() + threads * plan.private_floats();
}

void Direct::run(const ConvShape& shape, Schedule schedule, const ConvOperands& operands,
                 Threads threads) {
  run_spaced(shape, schedule, operands, {shape.output.h * shape.output.w, shape.output.w, 1},
             threads);
}

void Direct::run_spaced(const ConvShape& shape, Schedule schedule, const ConvOperands& operands,
                        Spacing spacing, Threads threads) {
  const Direct plan(shape, schedule, operands, spacing, threads.count);
  __builtin_memset(operands.workspace, 0, plan.zero_floats() * sizeof(float));
  const auto scratch_of = [&](Index worker) {
    return operands.workspace + plan.zero_floats() + worker * plan.private_floats();
  };
  const Index tasks = plan.blocks_ * plan.shares_;
  for (Index worker = 0; worker < min(threads.count, tasks); ++worker)
    listed(scratch_of(worker)) = -1;
  for_each_task(threads, tasks, [&](Index task, Index worker) {
    plan.run_block(part({0, plan.pixels_}, task / plan.shares_, plan.blocks_, kTileRows),
                   part({0, plan.panels_}, task % plan.shares_, plan.shares_), scratch_of(worker));
  });
}

Direct::Direct(const ConvShape& shape, Schedule schedule, const ConvOperands& operands,
               Spacing spacing, int threads)
    : shape_(shape),
      operands_(resolved(operands, shape)),
      spacing_(spacing),
      taps_(shape.filter.h * shape.filter.w),
      depth_(shape.in_channels / shape.groups),
      group_outs_(shape.out_channels / shape.groups),
      group_panels_(ceil_div(group_outs_, kPanelWidth)),
      panels_(shape.groups * group_panels_),
      pixels_(shape.batch * shape.output.h * shape.output.w) {
  const Index units = ceil_div(pixels_, kTileRows);
  blocks_ = ceil_div(units, ceil_div(schedule.block, kTileRows));
  // Cut along the schedule's axis until each thread has a few tasks, then along the other.
  const Index wanted = threads > 1 ? 4 * threads : 1;
  if (schedule.shared) {
    shares_ = min(panels_, ceil_div(wanted, blocks_));
    blocks_ = min(units, max(blocks_, ceil_div(threads, shares_)));
  } else {
    blocks_ = min(units, round_up(blocks_, threads));
    shares_ = min(panels_, ceil_div(threads, blocks_));
  }
  row_groups_ = ceil_div(units, blocks_);
  gathered_stride_ = taps_ == 1 ? stagger(shape.in_channels) : 0;
}

Index Direct::private_floats() const {
  const Index bytes = table_size() * sizeof(float*) + row_groups_ * sizeof(RowGroup);
  return stagger(kLineFloats + sum_floats() + gathered_floats() + bytes / sizeof(float));
}

Direct::Panel Direct::panel(Index index) const {
  const Index group = index / group_panels_;
  const Range outs = piece({0, group_outs_}, index % group_panels_, kPanelWidth);
  return {{group * group_outs_ + outs.begin, group * group_outs_ + outs.end},
          group * depth_,
          (group * round_up(group_outs_, kLanes) + outs.begin) * taps_ * depth_};
}

void Direct::list_inputs(Range pixels, const float* gathered, const float** table,
                         RowGroup* groups) const {
  const ConvShape& s = shape_;
  if (is_plain_product()) return list_rows(pixels, gathered, table, groups);
  Index x = pixels.begin % s.output.w, y = pixels.begin / s.output.w % s.output.h;
  Index image = pixels.begin / (s.output.w * s.output.h);
  for (Index left = pixels.size(); left > 0; left -= groups++->height) {
    const Index height = group_height(left);
    Index images[kTileRows], tops[kTileRows], lefts[kTileRows];
    bool contiguous =
        s.groups == 1 && s.dilation.w == 1 && operands_.strides.input == s.in_channels;
    for (Index r = 0; r < height; ++r) {
      groups->outputs[r] = image * spacing_.image + y * spacing_.row + x * spacing_.pixel;
      images[r] = image;
      tops[r] = y * s.stride.h - s.padding.h;
      lefts[r] = x * s.stride.w - s.padding.w;
      contiguous &= lefts[r] >= 0 && lefts[r] + s.filter.w <= s.input.w;
      if (++x == s.output.w) x = 0, ++y;
      if (y == s.output.h) y = 0, ++image;
    }
    const Index columns = contiguous ? 1 : s.filter.w;
    groups->height = height, groups->taps = s.filter.h * columns;
    for (Index i = 0; i < s.filter.h; ++i) {
      for (Index j = 0; j < columns; ++j, table += kTileRows) {
        for (Index r = 0; r < height; ++r) {
          const Index row = tops[r] + i * s.dilation.h, column = lefts[r] + j * s.dilation.w;
          const bool inside = row >= 0 && row < s.input.h && column >= 0 && column < s.input.w;
          const Index pixel = (images[r] * s.input.h + row) * s.input.w + column;
          table[r] = !inside    ? operands_.workspace
                     : gathered ? gathered + (pixel - pixels.begin) * gathered_stride_
                                : operands_.input + pixel * operands_.strides.input;
        }
      }
    }
  }
}

bool Direct::is_plain_product() const {
  const ConvShape& s = shape_;
  const bool in_order =
      s.stride.h == 1 && s.stride.w == 1 && s.padding.w == 0 && s.input.w == s.output.w;
  const bool dense =
      spacing_.row == s.output.w * spacing_.pixel && spacing_.image == s.output.h * spacing_.row;
  // A band of one image starts below its top, and so has padding below zero.
  const bool inside = s.batch == 1 ? s.padding.h <= 0 && s.output.h - s.padding.h <= s.input.h
                                   : s.padding.h == 0 && s.input.h == s.output.h;
  return taps_ == 1 && in_order && dense && inside;
}

void Direct::list_rows(Range pixels, const float* gathered, const float** table,
                       RowGroup* groups) const {
  const Index stride = gathered ? gathered_stride_ : operands_.strides.input;
  const float* row =
      gathered ? gathered
               : operands_.input + (pixels.begin - shape_.padding.h * shape_.input.w) * stride;
  for (Index pixel = pixels.begin; pixel < pixels.end; table += kTileRows, ++groups) {
    groups->height = group_height(pixels.end - pixel), groups->taps = 1;
    for (Index r = 0; r < groups->height; ++r, ++pixel, row += stride) {
      groups->outputs[r] = pixel * spacing_.pixel, table[r] = row;
    }
  }
}

// Writes bare sums if `sums` is not null, and otherwise the finished outputs.
template <int Vecs>
void Direct::multiply(const Panel& panel, Index pixels, const float* const* table,
                      const RowGroup* groups, float* sums) const {
  constexpr Index kWidth = Vecs * kLanes;
  const float* filters = operands_.packed + panel.offset;
  float* output = operands_.output + panel.outs.begin;
  const float* residual = operands_.residual ? operands_.residual + panel.outs.begin : nullptr;
  const PixelStrides strides = operands_.strides;
  Lookahead lookahead(filters + taps_ * depth_ * kWidth, kWidth, ceil_div(pixels, kTileRows));
  for (; pixels > 0; pixels -= groups->height, ++groups) {
    const Index taps = groups->taps, depth = taps == taps_ ? depth_ : depth_ * shape_.filter.w;
    with_constant<kTileRows>(groups->height, [&](auto constant) __attribute__((always_inline)) {
      constexpr int kRows = decltype(constant)::value;
      if (operands_.output_channels_last) {  // these lines have the whole product's time to arrive
        TORCHPLAN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          TORCHPLAN_UNROLL
          for (int at = 0; at < kWidth; at += kLineFloats) {
            __builtin_prefetch(output + groups->outputs[r] * strides.output + at, 1);
            if (residual) __builtin_prefetch(residual + groups->outputs[r] * strides.residual + at);
          }
        }
      }
      RegisterTile<kRows, Vecs> tile;
      for (Index tap = 0; tap < taps; ++tap, table += kTileRows) {
        const float* starts[kRows];
        TORCHPLAN_UNROLL
        for (int r = 0; r < kRows; ++r) starts[r] = table[r] + panel.first_in;
        tile.accumulate(starts, filters + tap * depth * kWidth, depth, lookahead);
      }
      if (sums) {
        tile.write(sums, kPanelWidth);
        sums += kRows * kPanelWidth;
        return;
      }
      TORCHPLAN_UNROLL
      for (int v = 0; v < Vecs; ++v) {
        const Clamped step(operands_.epilogue, panel.outs.begin + v * kLanes);
        TORCHPLAN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Index pixel = groups->outputs[r], at = v * kLanes;
          store(output + pixel * strides.output + at,
                residual ? step(tile.sum[r][v], load(residual + pixel * strides.residual + at))
                         : step(tile.sum[r][v]));
        }
      }
    });
  }
}

void Direct::run_block(Range pixels, Range panels, float* scratch) const {
  const bool is_listed = listed(scratch) == pixels.begin;
  listed(scratch) = pixels.begin, scratch += kLineFloats;
  float* gathered = scratch + sum_floats();
  const float** table = reinterpret_cast<const float**>(gathered + gathered_floats());
  RowGroup* groups = reinterpret_cast<RowGroup*>(table + table_size());
  if (operands_.gather && !is_listed) {
    gather_block(*operands_.gather, pixels, {0, shape_.in_channels}, {gathered, gathered_stride_});
  }
  if (!is_listed) list_inputs(pixels, operands_.gather ? gathered : nullptr, table, groups);
  const bool clamps = operands_.epilogue.activation == Activation::kClamp;
  for (Index index = panels.begin; index < panels.end; ++index) {
    const Panel panel = this->panel(index);
    const bool in_place =
        clamps && operands_.output_channels_last && panel.outs.size() % kLanes == 0;
    with_constant<kTileVecs>(ceil_div(panel.outs.size(), kLanes), [&](auto constant) {
      multiply<decltype(constant)::value>(panel, pixels.size(), table, groups,
                                          in_place ? nullptr : scratch);
    });
    if (!in_place) finish(scratch, pixels, panel.outs);
  }
}

// Takes the sums to the output, in runs of pixels that are evenly spaced there.
void Direct::finish(float* sums, Range pixels, Range outs) const {
  const Index width = shape_.output.w, plane = shape_.output.h * width;
  const Index run = spacing_.row == width * spacing_.pixel ? plane : width;
  for (Index pixel = pixels.begin, count; pixel < pixels.end; pixel += count) {
    const Index image = pixel / plane, at = pixel % plane;
    count = min(pixels.end - pixel, run - at % run);
    if (operands_.output_channels_last) {
      const Index first =
          image * spacing_.image + at / width * spacing_.row + at % width * spacing_.pixel;
      Pixels<const float> residual = residual_at(operands_, first, outs.begin);
      Pixels<float> output = output_at(operands_, first, outs.begin);
      residual.stride *= spacing_.pixel, output.stride *= spacing_.pixel;
      apply_step(operands_.epilogue, outs, count, {sums, kPanelWidth}, residual, output);
    } else {
      const Range vectors = {outs.begin, outs.begin + round_up(outs.size(), kLanes)};
      apply_step(operands_.epilogue, vectors, count, {sums, kPanelWidth}, {}, {sums, kPanelWidth});
      float* to = operands_.output + (image * shape_.out_channels + outs.begin) * plane + at;
      transpose_block(sums, kPanelWidth, to, plane, count, outs.size());
    }
    sums += count * kPanelWidth;
  }
}

const ConvKernel kDirect = kEntry<Direct>;

}  // namespace torchplan::TORCHPLAN_ISA

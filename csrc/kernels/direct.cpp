#include "direct.h"

#include "kernels.h"
#include "lanes.h"
#include "pointwise.h"
#include "transpose.h"

namespace torchplan::TORCHPLAN_ISA {

namespace {

bool is_narrow(const ConvShape& s) {
  const Index width = s.in_channels / s.groups;
  return s.groups > 1 && s.in_channels == s.out_channels && width % kTileVecs == 0 &&
         kLanes / 2 % width == 0;
}

Direct::Spacing dense_spacing(const ConvShape& s) {
  return {s.output.h * s.output.w, s.output.w, 1};
}

Index work_of(const ConvShape& s) {
  const Index pixels = s.batch * s.output.h * s.output.w;
  return Direct::packed_size(s) * (pixels + kFetchWork) + kFetchWork * pixels * s.out_channels;
}

}  // namespace

Index Direct::packed_size(const ConvShape& shape) {
  const Index groups = is_narrow(shape) ? 1 : shape.groups;
  return shape.filter.h * shape.filter.w * (shape.in_channels / shape.groups) * groups *
         round_up(shape.out_channels / groups, kLanes);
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
    const Index corner = index / plan.group_panels_ * group_stride +
                         panel.outs.begin % plan.group_outs_ * filters.out_stride;
    float* to = packed + panel.offset;
    for (Index tap = 0; tap < plan.taps_; ++tap) {
      const float* first = filters.data + tap / shape.filter.w * filters.h_stride +
                           tap % shape.filter.w * filters.w_stride;
      for (Index k = 0; k < plan.depth_; ++k) {
        for (Index out = panel.outs.begin; out < panel.outs.end; out += kLanes, to += kLanes) {
          const Index count = min(panel.outs.end - out, kLanes);
          if (!plan.narrow_) {
            store(to, gather(first + corner + (out - panel.outs.begin) * filters.out_stride +
                                 k * filters.in_stride,
                             filters.out_stride, count));
            continue;
          }
          store(to, Vec{});
          for (Index lane = 0; lane < count; ++lane) {
            const Index group = (out + lane) / plan.depth_, in = lane % plan.depth_;
            to[lane] = first[group * group_stride + (in ^ k) * filters.out_stride +
                             in * filters.in_stride];
          }
        }
      }
    }
  });
}

Index Direct::workspace_size(const ConvShape& shape, Schedule schedule, int threads) {
  return spaced_workspace_size(shape, schedule, dense_spacing(shape), threads);
}

Index Direct::spaced_workspace_size(const ConvShape& shape, Schedule schedule, Spacing spacing,
                                    int threads) {
  return threads * Direct(shape, schedule, {}, spacing, threads).private_floats();
}

// A block's inputs stay in the second-level cache, and so does the table that lists them.
Schedule Direct::schedule(const ConvShape& s, Blocking blocking, int) {
  const Index taps = max(s.filter.h * s.filter.w, 1), room = caches().second;
  const Index inputs = s.in_channels * min(s.stride.h * s.stride.w, taps);
  const Index block = clamp(room / 2 / inputs, 54, 216);
  return {clamp(room / 8 / taps, 1, block), blocking == Blocking::kShared};
}

void Direct::run(const ConvShape& shape, Schedule schedule, const ConvOperands& operands,
                 Threads threads) {
  run_spaced(shape, schedule, operands, dense_spacing(shape), threads);
}

void Direct::run_spaced(const ConvShape& shape, Schedule schedule, const ConvOperands& operands,
                        Spacing spacing, Threads threads) {
  const Threads team = worth(threads, work_of(shape));
  const Direct plan(shape, schedule, operands, spacing, team.count);
  const Index blocks = plan.blocks_, shares = plan.shares_, each = plan.private_floats();
  const bool by_shares = schedule.shared && !operands.gather;
  for_each_task(team, blocks * shares, [&](Index task, Index worker) {
    const Index block = by_shares ? task % blocks : task / shares;
    const Index share = by_shares ? task / blocks : task % shares;
    plan.run_block(part({0, plan.pixels_}, block, blocks), part({0, plan.panels_}, share, shares),
                   plan.scratch_at(scratch_in(plan.operands_, 0, each, worker, threads.count)));
  });
}

Direct::Direct(const ConvShape& shape, Schedule schedule, const ConvOperands& operands,
               Spacing spacing, int threads)
    : shape_(shape),
      operands_(resolved(operands, shape)),
      spacing_(spacing),
      narrow_(is_narrow(shape)),
      taps_(shape.filter.h * shape.filter.w),
      depth_(shape.in_channels / shape.groups),
      group_outs_(narrow_ ? shape.out_channels : shape.out_channels / shape.groups),
      group_panels_(ceil_div(group_outs_, kPanelWidth)),
      panels_(narrow_ ? group_panels_ : shape.groups * group_panels_),
      pixels_(shape.batch * shape.output.h * shape.output.w) {
  const Index most = ceil_div(pixels_, kTileRows);
  block_ = min(max(schedule.block, kTileRows), pixels_);
  // Where another pass over the filters costs little, gathered inputs stay in the first cache.
  const bool brief = operands.gather && depth_ * shape.out_channels <= caches().second / 8;
  const Index few = max(caches().first / 2 / depth_, 8 * kTileRows);
  blocks_ = ceil_div(pixels_, brief ? min(block_, few) : block_);
  // Cut along the schedule's axis, then along the other until the threads have equal work.
  if (schedule.shared && threads > 1) {
    shares_ = min(panels_, panels_ % threads && panels_ < 4 * threads ? panels_ : threads);
    while (blocks_ < most && blocks_ * shares_ % threads && blocks_ * shares_ < 8 * threads)
      ++blocks_;
  } else {
    blocks_ = min(most, round_up(blocks_, threads));
    shares_ = min(panels_, ceil_div(threads, blocks_));
  }
  // Where outputs are not dense, each row of the image starts a group.
  row_groups_ = ceil_div(block_, kTileRows) + (is_dense() ? 0 : block_ / shape.output.w + 2);
  gathered_stride_ = taps_ == 1 ? stagger(shape.in_channels) : 0;
}

Index Direct::private_floats() const {
  const Index bytes = table_size() * sizeof(float*) + (row_groups_ + 1) * sizeof(RowGroup);
  return stagger(zero_floats() + sum_floats() + gathered_floats() + bytes / sizeof(float));
}

Direct::Scratch Direct::scratch_at(float* sums) const {
  float *gathered = sums + sum_floats(), *zeros = gathered + gathered_floats();
  const float** table = reinterpret_cast<const float**>(zeros + zero_floats());
  return {sums, gathered, zeros, table, reinterpret_cast<RowGroup*>(table + table_size())};
}

// Panels are of near-equal width, since one of a single vector needs a load for every product.
Direct::Panel Direct::panel(Index index) const {
  const Index group = index / group_panels_;
  const Range outs = part({0, group_outs_}, index % group_panels_, group_panels_, kLanes);
  return {{group * group_outs_ + outs.begin, group * group_outs_ + outs.end},
          group * depth_,
          (group * round_up(group_outs_, kLanes) + outs.begin) * taps_ * depth_};
}

bool Direct::is_dense() const {
  return spacing_.row == shape_.output.w * spacing_.pixel &&
         spacing_.image == shape_.output.h * spacing_.row;
}

bool Direct::is_plain_product() const {
  const ConvShape& s = shape_;
  const bool in_order =
      s.stride.h == 1 && s.stride.w == 1 && s.padding.w == 0 && s.input.w == s.output.w;
  // A band of one image starts below its top, and so has padding below zero.
  const bool inside = s.batch == 1 ? s.padding.h <= 0 && s.output.h - s.padding.h <= s.input.h
                                   : s.padding.h == 0 && s.input.h == s.output.h;
  return taps_ == 1 && in_order && is_dense() && inside && !operands_.input_ring;
}

void Direct::list_rows(Range pixels, Scratch to) const {
  const Index first = pixels.begin - shape_.padding.h * shape_.input.w;
  Pixels<const float> rows = {to.gathered, gathered_stride_};
  if (operands_.gather) {
    gather_block(*operands_.gather, {first, first + pixels.size()}, {0, shape_.in_channels},
                 {to.gathered, gathered_stride_});
  } else {
    rows = from_pixel<const float>({operands_.input, operands_.strides.input}, first);
  }
  for (Index pixel = pixels.begin, height; pixel < pixels.end; pixel += height) {
    height = next_group(pixels.end - pixel, kTileRows);
    *to.groups++ = {height, pixel * spacing_.pixel, false};
    for (Index r = 0; r < kTileRows; ++r)
      *to.table++ = rows.data + min(r, height - 1) * rows.stride;
    rows.data += height * rows.stride;
  }
  to.groups->height = 0;
}

void Direct::list_windows(Range pixels, Scratch to) const {
  const ConvShape s = shape_;
  const Index ring = operands_.input_ring;
  const Index stride = operands_.strides.input, down = s.dilation.h * s.input.w * stride;
  const bool dense = is_dense(),
             has_rows = s.groups == 1 && s.dilation.w == 1 && stride == s.in_channels;
  __builtin_memset(to.zeros, 0, zero_floats() * sizeof(float));
  Index x = pixels.begin % s.output.w, y = pixels.begin / s.output.w % s.output.h;
  Index image = pixels.begin / (s.output.w * s.output.h);
  for (Index left = pixels.size(), height; left > 0;
       left -= height, to.table += taps_ * kTileRows) {
    height = next_group(dense ? left : min(left, s.output.w - x), kTileRows);
    const Index output = image * spacing_.image + y * spacing_.row + x * spacing_.pixel;
    const Index top = y * s.stride.h - s.padding.h, edge = x * s.stride.w - s.padding.w;
    const bool interior =
        !ring && x + kTileRows < s.output.w && top >= 0 && edge >= 0 &&
        top + (s.filter.h - 1) * s.dilation.h < s.input.h &&
        edge + (kTileRows - 1) * s.stride.w + (s.filter.w - 1) * s.dilation.w < s.input.w;
    *to.groups++ = {height, output, interior && has_rows};
    const float** entry = to.table;
    if (interior) {
      const float* corner =
          operands_.input + ((image * s.input.h + top) * s.input.w + edge) * stride;
      for (Index i = 0; i < s.filter.h; ++i, corner += down) {
        for (Index j = 0; j < (has_rows ? 1 : s.filter.w); ++j) {
          Strided rows{corner + j * s.dilation.w * stride, s.stride.w * stride};
          for (Index r = 0; r < kTileRows; ++r) *entry++ = rows.next();
        }
      }
      x += height;
      continue;
    }
    for (Index at = 0; at < taps_ * kTileRows && height < kTileRows; ++at) entry[at] = to.zeros;
    for (Index r = 0; r < height; ++r, entry = to.table + r) {
      for (Index i = 0; i < s.filter.h; ++i) {
        const Index row = y * s.stride.h - s.padding.h + i * s.dilation.h;
        const Index first = (image * s.input.h + (ring ? row % ring : row)) * s.input.w;
        for (Index j = 0; j < s.filter.w; ++j, entry += kTileRows) {
          const Index column = x * s.stride.w - s.padding.w + j * s.dilation.w;
          const bool inside = row >= 0 && row < s.input.h && column >= 0 && column < s.input.w;
          *entry = inside ? operands_.input + (first + column) * stride : to.zeros;
        }
      }
      if (++x == s.output.w) x = 0, ++y;
      if (y == s.output.h) y = 0, ++image;
    }
  }
  to.groups->height = 0;
}

TORCHPLAN_INLINE Pixels<const float> Direct::residual_of(const RowGroup& group,
                                                         const Panel& panel) const {
  return {residual_at(operands_, group.output, panel.outs.begin).data,
          operands_.strides.residual * spacing_.pixel};
}

TORCHPLAN_INLINE Pixels<float> Direct::output_of(const RowGroup& group, const Panel& panel) const {
  return {output_at(operands_, group.output, panel.outs.begin).data,
          operands_.strides.output * spacing_.pixel};
}

// Adds some of a panel's rows to a block's sums. After the last, NHWC outputs are finished.
template <int Vecs>
void Direct::multiply(const Panel& panel, Range depths, Index pixels, Scratch scratch) const {
  constexpr Index kWidth = Vecs * kLanes;
  const float* filters = operands_.packed + panel.offset + depths.begin * kWidth;
  const bool resumes = depths.begin > 0;
  const bool finishes = depths.end == taps_ * depth_ && operands_.output_channels_last;
  const Pointwise step = operands_.epilogue;
  const bool in_registers = fits_in_registers(step) && panel.outs.size() == kWidth;
  const Index lengths[2] = {depth_, depth_ * shape_.filter.w};
  const Index first_taps[2] = {resumes ? depths.begin / lengths[0] : 0,
                               resumes ? depths.begin / lengths[1] : 0};
  Lookahead lookahead(filters + depths.size() * kWidth, kWidth, ceil_div(pixels, kTileRows));
  float* sums = scratch.sums;
  for (const RowGroup* group = scratch.groups; group->height; ++group) {
    const Pixels<const float> residual = residual_of(*group, panel);
    const Pixels<float> output = output_of(*group, panel);
    if (finishes) {  // these lines have the whole product's time to arrive
      prefetch<kTileRows, kWidth>(output);
      if (residual.data) prefetch<kTileRows, kWidth>(residual);
    }
    const Index length = lengths[group->by_rows], tap = first_taps[group->by_rows];
    const float* const* table = scratch.table + tap * kTileRows;
    scratch.table += taps_ * kTileRows;
    with_constant<kTileRows>(group->height, [&](auto constant) __attribute__((always_inline)) {
      constexpr int kRows = decltype(constant)::value;
      RegisterTile<kRows, Vecs> tile;
      if (resumes) tile.read(sums, kPanelWidth);
      for (Index done = 0, skip = depths.begin - tap * length; done < depths.size(); skip = 0) {
        const float* starts[kRows];
        TORCHPLAN_UNROLL
        for (int r = 0; r < kRows; ++r) starts[r] = table[r] + panel.first_in + skip;
        const Index count = min(length - skip, depths.size() - done);
        tile.accumulate(starts, filters + done * kWidth, count, lookahead);
        done += count, table += kTileRows;
      }
      if (finishes && in_registers)
        return finish_tile(tile.sum, step, panel.outs.begin, residual, output);
      tile.write(sums, kPanelWidth);
    });
    if (finishes && !in_registers) {
      apply_step(step, panel.outs, group->height, {sums, kPanelWidth}, residual, output);
    }
    if (resumes || !finishes) sums += group->height * kPanelWidth;
  }
}

void Direct::multiply_narrow(const Panel& panel, Scratch scratch) const {
  const Index width = round_up(panel.outs.size(), kLanes);
  for (const RowGroup* group = scratch.groups; group->height; ++group) {
    for (Index at = 0; at < width; at += kLanes) {
      const Lanes lanes(panel.outs.size() - at);
      for (Index k = 0; k < depth_; k += kTileVecs) {
        RegisterTile<kTileRows, kTileVecs> tile;
        const float* filters = operands_.packed + panel.offset + k * width + at;
        for (Index tap = 0; tap < taps_; ++tap, filters += depth_ * width) {
          Vec column[kTileVecs];
          TORCHPLAN_UNROLL
          for (int v = 0; v < kTileVecs; ++v) column[v] = load(filters + v * width);
          TORCHPLAN_UNROLL
          for (int r = 0; r < kTileRows; ++r) {
            const Vec inputs =
                lanes.read(scratch.table[tap * kTileRows + r] + panel.outs.begin + at);
            TORCHPLAN_UNROLL
            for (int v = 0; v < kTileVecs; ++v) tile.sum[r][v] += inputs * column[v];
          }
        }
        TORCHPLAN_UNROLL
        for (int r = 0; r < kTileRows; ++r) {
          Vec sum = tile.sum[r][0];
          TORCHPLAN_UNROLL
          for (int v = 1; v < kTileVecs; ++v) sum += flipped(tile.sum[r][v], v, kEveryLane);
          float* to = scratch.sums + r * kPanelWidth + at;
          store(to, k ? load(to) + flipped(sum, k, kEveryLane) : sum);
        }
      }
    }
    scratch.table += taps_ * kTileRows;
    if (operands_.output_channels_last) {
      apply_step(operands_.epilogue, panel.outs, group->height, {scratch.sums, kPanelWidth},
                 residual_of(*group, panel), output_of(*group, panel));
    } else {
      scratch.sums += group->height * kPanelWidth;
    }
  }
}

void Direct::run_block(Range pixels, Range panels, Scratch scratch) const {
  is_plain_product() ? list_rows(pixels, scratch) : list_windows(pixels, scratch);
  for (Index index = panels.begin; index < panels.end; ++index) {
    const Panel panel = this->panel(index);
    if (narrow_) {
      multiply_narrow(panel, scratch);
    } else {
      // A deep panel is taken in parts, which leave the inputs in the cache. Sums go on in order.
      const Index depth = taps_ * depth_, vectors = ceil_div(panel.outs.size(), kLanes);
      const Index parts = depth * vectors * kLanes / (caches().second / 8) + 1;
      for (Index at = 0; at < parts; ++at) {
        with_constant<kTileVecs>(vectors, [&](auto constant) {
          multiply<constant.value>(panel, part({0, depth}, at, parts, kLineFloats), pixels.size(),
                                   scratch);
        });
      }
    }
    if (!operands_.output_channels_last) write_planes(scratch.sums, pixels, panel.outs);
  }
}

void Direct::write_planes(float* sums, Range pixels, Range outs) const {
  const Index plane = shape_.output.h * shape_.output.w;
  const Range vectors = {outs.begin, outs.begin + round_up(outs.size(), kLanes)};
  apply_step(operands_.epilogue, vectors, pixels.size(), {sums, kPanelWidth}, {},
             {sums, kPanelWidth});
  for (Index pixel = pixels.begin, count; pixel < pixels.end; pixel += count) {
    const Index image = pixel / plane, at = pixel % plane;
    count = min(pixels.end - pixel, plane - at);
    float* to = operands_.output + (image * shape_.out_channels + outs.begin) * plane + at;
    transpose_block(sums, kPanelWidth, to, plane, count, outs.size());
    sums += count * kPanelWidth;
  }
}

const ConvKernel kDirect = kEntry<Direct, true>;

}  // namespace torchplan::TORCHPLAN_ISA

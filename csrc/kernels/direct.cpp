#include "direct.h"

#include "kernels.h"
#include "pointwise.h"
#include "transpose.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

Direct::Spacing dense_spacing(const ConvShape& s) {
  return {s.output.h * s.output.w, s.output.w, 1};
}

Index work_of(const ConvShape& s) {
  const Index pixels = s.batch * s.output.h * s.output.w;
  return Direct::packed_size(s) * (pixels + kFetchWork) + kFetchWork * pixels * s.out_channels;
}

}  // namespace

Direct::Panels::Panels(const ConvShape& s) {
  constexpr Index kHalf = kLanes / 2;
  const Index ins = s.in_channels / s.groups;
  narrow = s.groups > 1 && s.in_channels == s.out_channels && ins % kTileVecs == 0 &&
           (kLanes == 8 ? kLanes : kHalf) % ins == 0;
  groups = narrow ? 1 : s.groups, outs = s.out_channels / groups;
  depth = s.filter.h * s.filter.w * ins;
  const Index halves = ceil_div(outs, kHalf);
  paired = 0;
  if (!narrow && ins % 2 == 0 &&
      depth >= 32) {  // shallower ones would not repay adding up the pairs
    if (halves % 2)
      paired = min(halves, kTileVecs - 1) * kHalf;
    else if (kTileVecs == 2 ? halves % 4 : halves == 2)
      paired = kLanes;
  }
  width = round_up(outs, paired ? kHalf : kLanes);
  plain = ceil_div(width - paired, kPanelWidth);
}

// Plain ones are of near-equal width, since one of a single vector needs a load for every product.
Direct::Panel Direct::Panels::operator[](Index index) const {
  const Index each = plain + (paired > 0), group = index / each, at = index % each;
  const Range columns =
      at < plain ? part({0, width - paired}, at, plain, kLanes) : Range{width - paired, width};
  return {narrow       ? Form::kGroups
          : at < plain ? Form::kPlain
                       : Form::kPaired,
          {group * outs + columns.begin, group * outs + min(columns.end, outs)},
          group,
          (group * width + columns.begin) * depth,
          columns.size()};
}

Index Direct::packed_size(const ConvShape& shape) {
  const Panels panels(shape);
  return panels.groups * panels.width * panels.depth;
}

void Direct::pack(const ConvShape& shape, Filters filters, float* packed, Threads threads) {
  pack_groups(shape, filters, shape.out_channels / shape.groups * filters.out_stride, packed,
              threads);
}

void Direct::pack_groups(const ConvShape& shape, Filters filters, Index group_stride, float* packed,
                         Threads threads) {
  const Direct plan(shape, {kTileRows, false}, {}, {}, 1);
  for_each_task(threads, plan.panels_.count(), [&](Index index, Index) {
    const Panel panel = plan.panels_[index];
    for (Index tap = 0; tap < plan.taps_; ++tap) {
      Filters own = filters;
      own.data += tap / shape.filter.w * filters.h_stride + tap % shape.filter.w * filters.w_stride;
      plan.pack_tap(panel, own, group_stride,
                    packed + panel.offset + tap * plan.depth_ * panel.width);
    }
  });
}

void Direct::pack_tap(const Panel& panel, Filters filters, Index group_stride, float* to) const {
  const auto [data, out_stride, in_stride, h_stride, w_stride] = filters;
  const float* first =
      data + panel.group * group_stride + panel.outs.begin % panels_.outs * out_stride;
  const Index count = panel.outs.size();
  const bool transposes = panel.form == Form::kPlain && in_stride == 1 && depth_ >= kLanes;
  if (panel.form != Form::kPlain || (transposes && count < panel.width))
    __builtin_memset(to, 0, depth_ * panel.width * sizeof(float));
  if (transposes) return transpose_block(first, out_stride, to, panel.width, count, depth_);
  for (Index k = 0; k < depth_; ++k, to += panel.width) {
    if (panel.form == Form::kPlain) {
      for (Index at = 0; at < count; at += kLanes) {
        store(to + at, gather(first + at * out_stride + k * in_stride, out_stride, count - at));
      }
    } else if (panel.form == Form::kPaired) {
      float* pairs = k % 2 ? to - panel.width + 1 : to;
      for (Index at = 0; at < count; ++at) pairs[2 * at] = first[at * out_stride + k * in_stride];
    } else {
      for (Index at = 0; at < count; ++at) {
        const Index group = (panel.outs.begin + at) / depth_, in = at % depth_;
        to[at] = data[group * group_stride + (in ^ k) * out_stride + in * in_stride];
      }
    }
  }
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
    plan.run_block(part({0, plan.pixels_}, block, blocks),
                   part({0, plan.panels_.count()}, share, shares),
                   plan.scratch_at(scratch_in(plan.operands_, 0, each, worker, threads.count)));
  });
}

Direct::Direct(const ConvShape& shape, Schedule schedule, const ConvOperands& operands,
               Spacing spacing, int threads)
    : shape_(shape),
      operands_(resolved(operands, shape)),
      spacing_(spacing),
      panels_(shape),
      taps_(shape.filter.h * shape.filter.w),
      depth_(shape.in_channels / shape.groups),
      pixels_(shape.batch * shape.output.h * shape.output.w) {
  const Index most = ceil_div(pixels_, kTileRows), panels = panels_.count();
  block_ = min(max(schedule.block, kTileRows), pixels_);
  // Where another pass over the filters costs little, gathered inputs stay in the first cache.
  const bool brief = operands.gather && depth_ * shape.out_channels <= caches().second / 8;
  const Index few = max(caches().first / 2 / depth_, 8 * kTileRows);
  blocks_ = ceil_div(pixels_, brief ? min(block_, few) : block_);
  // Cut along the schedule's axis, then along the other until the threads have equal work.
  if (schedule.shared && threads > 1) {
    shares_ = panels % threads && panels < 4 * threads ? panels : threads;
    while (blocks_ < most && blocks_ * shares_ % threads && blocks_ * shares_ < 8 * threads)
      ++blocks_;
  } else {
    blocks_ = min(most, round_up(blocks_, threads));
    shares_ = min(panels, ceil_div(threads, blocks_));
  }
  // Where outputs are not dense, each row of the image starts a tile.
  most_runs_ = ceil_div(block_, kTileRows) + (is_dense() ? 0 : block_ / shape.output.w + 2);
  gathered_stride_ = taps_ == 1 ? stagger(shape.in_channels) : 0;
}

Index Direct::private_floats() const {
  const Index bytes = table_size() * sizeof(float*) + (most_runs_ + 1) * sizeof(Run);
  return stagger(zero_floats() + sum_floats() + gathered_floats() + bytes / sizeof(float));
}

Direct::Scratch Direct::scratch_at(float* sums) const {
  float *gathered = sums + sum_floats(), *zeros = gathered + gathered_floats();
  const float** table = reinterpret_cast<const float**>(zeros + zero_floats());
  return {sums, gathered, zeros, table, reinterpret_cast<Run*>(table + table_size())};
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
  // The first tiles are one row taller than the others.
  const Index tiles = ceil_div(pixels.size(), kTileRows), taller = pixels.size() % tiles;
  for (Index pixel = pixels.begin, height = pixels.size() / tiles + (taller > 0);
       pixel < pixels.end; --height) {
    const Index count = pixel == pixels.begin && taller ? taller : tiles - taller;
    *to.runs++ = {count, height, pixel * spacing_.pixel, height * rows.stride, false};
    for (Index r = 0; r < kTileRows; ++r)
      *to.table++ = rows.data + min(r, height - 1) * rows.stride;
    pixel += count * height, rows.data += count * height * rows.stride;
  }
  to.runs->tiles = 0;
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
  // The outputs of a row up to this one have whole windows, and it is not the last.
  const Index inner_end =
      min((s.input.w + s.padding.w - (s.filter.w - 1) * s.dilation.w + s.stride.w - 1) / s.stride.w,
          s.output.w - 1);
  for (Index left = pixels.size(); left > 0; to.table += taps_ * kTileRows) {
    const Index output = image * spacing_.image + y * spacing_.row + x * spacing_.pixel;
    const Index top = y * s.stride.h - s.padding.h, edge = x * s.stride.w - s.padding.w;
    const bool inner =
        !ring && top >= 0 && edge >= 0 && top + (s.filter.h - 1) * s.dilation.h < s.input.h;
    // The block's last two tiles share their rows.
    const Index tiles =
        inner ? min(inner_end - x, left % kTileRows ? left - kTileRows : left) / kTileRows : 0;
    const float** entry = to.table;
    if (tiles > 0) {
      *to.runs++ = {tiles, kTileRows, output, kTileRows * s.stride.w * stride, has_rows};
      const float* corner =
          operands_.input + ((image * s.input.h + top) * s.input.w + edge) * stride;
      for (Index i = 0; i < s.filter.h; ++i, corner += down) {
        for (Index j = 0; j < (has_rows ? 1 : s.filter.w); ++j) {
          Strided rows{corner + j * s.dilation.w * stride, s.stride.w * stride};
          for (Index r = 0; r < kTileRows; ++r) *entry++ = rows.next();
        }
      }
      x += tiles * kTileRows, left -= tiles * kTileRows;
      continue;
    }
    const Index height = next_group(dense ? left : min(left, s.output.w - x), kTileRows);
    *to.runs++ = {1, height, output, 0, false}, left -= height;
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
  to.runs->tiles = 0;
}

// Where the filters stay in the cache and the images do not, the larger of what the block after
// these pixels reads.
Direct::Span Direct::upcoming(Range pixels) const {
  const ConvShape& s = shape_;
  const Index room = caches().second, channels = s.in_channels + s.out_channels;
  const bool streams = pixels_ * channels >= 2 * room && 4 * panels_.depth * panels_.width <= room;
  if (!streams || !is_plain_product()) return {};
  const Gather* gather = operands_.gather;
  Source source =
      gather ? gather->sources[0] : Source{operands_.input, s.in_channels, operands_.strides.input};
  if (operands_.residual && s.out_channels > s.in_channels)
    source = {operands_.residual, s.out_channels, operands_.strides.residual};
  const Index stride = max(source.stride, source.channels),
              count = min(pixels.size(), pixels_ - pixels.end);
  if (stride > 2 * source.channels || (gather && gather->border)) return {};
  return {source.data + pixels.end * stride, count * stride};
}

void Direct::run_block(Range pixels, Range panels, const Scratch& scratch) const {
  is_plain_product() ? list_rows(pixels, scratch) : list_windows(pixels, scratch);
  const Span next = upcoming(pixels);
  for (Index index = panels.begin; index < panels.end; ++index) {
    const Panel panel = panels_[index];
    const Range share = part({0, next.floats}, index - panels.begin, panels.size());
    multiply(panel, pixels.size(), {next.data + share.begin, share.size()}, scratch);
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

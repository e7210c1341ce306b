// The filters' gradient as a matrix product over pixels: grad_output^T times the unfolded input.
// A task owns a rectangle of the gradient, and copies what it needs a block of pixels at a time.
#include "gemm.h"
#include "kernels.h"
#include "partials.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

constexpr Index kMostOuts = 192, kMostColumns = 256;  // a rectangle and its inputs fit 512 KiB

// May write up to a vector more than it is asked to.
TORCHPLAN_INLINE void copy_floats(const float* from, float* to, Index floats) {
  for_each_vector(floats, [&](Index at, Index count) __attribute__((always_inline)) {
    store(to + at, from ? load_up_to(from + at, count) : Vec{});
  });
}

class DirectGradient {
 public:
  static Index workspace_size(const ConvShape& shape, Schedule schedule, int threads) {
    const DirectGradient plan(shape, schedule, {});
    return plan.partials_.floats() + threads * plan.private_floats();
  }

  static void run(const ConvShape& shape, Schedule schedule, const GradientOperands& operands,
                  Threads threads) {
    const DirectGradient plan(shape, schedule, operands);
    const Index splits = plan.partials_.splits, across = plan.across_;
    const Index down =
        max(plan.down_, min(ceil_div(2 * threads.count, shape.groups * splits * across),
                            ceil_div(plan.outs_, 4 * kTileRows)));
    for_each_task(threads, splits * shape.groups * down * across, [&](Index task, Index worker) {
      const Range columns = part({0, plan.columns_}, task % across, across, kPanelWidth);
      const Range outs = part({0, plan.outs_}, task / across % down, down, kTileRows);
      task /= across * down;
      plan.run_rectangle(
          task / shape.groups, task % shape.groups, outs, columns,
          operands.workspace + plan.partials_.floats() + worker * plan.private_floats());
    });
    plan.partials_.reduce(operands.workspace, operands.gradient, operands.gradient_channels_last,
                          threads);
  }

 private:
  static constexpr Index kGradStride = stagger(kMostOuts + kLanes);
  static constexpr Index kInputStride = stagger(kMostColumns + kLanes);

  DirectGradient(const ConvShape& shape, Schedule schedule, const GradientOperands& operands)
      : shape_(shape),
        operands_(operands),
        block_(schedule.block),
        pixels_(shape.batch * shape.output.h * shape.output.w),
        depth_(shape.in_channels / shape.groups),
        outs_(shape.out_channels / shape.groups),
        columns_(shape.filter.h * shape.filter.w * depth_),
        down_(ceil_div(outs_, kMostOuts)),
        across_(ceil_div(columns_, kMostColumns)),
        partials_(shape.out_channels, shape.filter.h * shape.filter.w, depth_, depth_,
                  ceil_div(pixels_, block_), shape.groups * down_ * across_) {}

  Index private_floats() const { return block_ * (kGradStride + kInputStride); }

  bool is_plain_product() const {
    const ConvShape& s = shape_;
    return columns_ == s.in_channels && s.groups == 1 && s.stride.h * s.stride.w == 1 &&
           s.input.h == s.output.h && s.input.w == s.output.w && !s.padding.h && !s.padding.w;
  }

  // Small operands are in the cache already, and short rows use all of its sets. The last vector of
  // a row may then reach into the next.
  bool reads_in_place(Index stride) const {
    return stride <= kMostOuts && stride >= kLanes && stride % 64 &&
           pixels_ * stride <= caches().second;
  }

  static Pixels<const float> copied(Pixels<const float> from, Index rows, Index floats,
                                    Pixels<float> to) {
    constexpr Index kAhead = 8;
    for (Index row = 0; row < rows; ++row) {
      const float* next = from.data + min(row + kAhead, rows - 1) * from.stride;
      for (Index at = 0; at < floats; at += kLineFloats) __builtin_prefetch(next + at);
      copy_floats(from.data + row * from.stride, to.data + row * to.stride, floats);
    }
    return {to.data, to.stride};
  }

  void run_rectangle(Index split, Index group, Range outs, Range columns, float* scratch) const {
    const Range pixels = part({0, pixels_}, split, partials_.splits);
    const Index first_out = group * outs_ + outs.begin, blocks = ceil_div(pixels.size(), block_);
    const Pixels<float> grads = {scratch, stagger(outs.size())};
    const Pixels<float> inputs = {scratch + block_ * kGradStride, stagger(columns.size() + kLanes)};
    float* sums = operands_.workspace + split * partials_.split_floats() +
                  first_out * partials_.row_stride + columns.begin;
    for (Index index = 0; index < blocks; ++index) {
      const Range block = part(pixels, index, blocks);
      Pixels<const float> left = {
          operands_.grad_output + block.begin * shape_.out_channels + first_out,
          shape_.out_channels};
      Pixels<const float> right = {operands_.input + block.begin * depth_ + columns.begin, depth_};
      if (!reads_in_place(left.stride)) left = copied(left, block.size(), outs.size(), grads);
      if (!is_plain_product()) {
        unfold(block, group, columns, inputs);
        right = {inputs.data, inputs.stride};
      } else if (!reads_in_place(depth_) || (depth_ % kLanes && block.end == pixels_)) {
        right = copied(right, block.size(), columns.size(), inputs);
      }
      for (Index at = 0; at < columns.size(); at += kPanelWidth) {
        multiply_transposed(left, outs.size(), {right.data + at, right.stride},
                            min(columns.size() - at, kPanelWidth), block.size(),
                            {sums + at, partials_.row_stride}, index > 0);
      }
    }
  }

  // Away from the left and right borders, the rest of a filter row is one contiguous run.
  void unfold(Range pixels, Index group, Range columns, Pixels<float> to) const {
    const ConvShape& s = shape_;
    const Index first_tap = columns.begin / depth_, first_channel = columns.begin % depth_;
    const Extent first = {first_tap / s.filter.w, first_tap % s.filter.w};
    Index x = pixels.begin % s.output.w, y = pixels.begin / s.output.w % s.output.h;
    Index image = pixels.begin / (s.output.w * s.output.h);
    for (Index pixel = pixels.begin; pixel < pixels.end; ++pixel, to.data += to.stride) {
      const Index top = y * s.stride.h - s.padding.h, left = x * s.stride.w - s.padding.w;
      const bool contiguous =
          s.groups == 1 && s.dilation.w == 1 && left >= 0 && left + s.filter.w <= s.input.w;
      Index i = first.h, j = first.w, channel = first_channel, done = 0;
      if (contiguous && columns.size() == columns_ && top >= 0 &&
          top + (s.filter.h - 1) * s.dilation.h < s.input.h) {
        const float* from =
            operands_.input + ((image * s.input.h + top) * s.input.w + left) * depth_;
        const Index run = s.filter.w * depth_, down = s.dilation.h * s.input.w * depth_;
        for (; done < columns_; done += run, from += down) copy_floats(from, to.data + done, run);
      }
      for (; done < columns.size(); channel = 0) {
        const Index row = top + i * s.dilation.h, column = left + j * s.dilation.w;
        const bool inside = row >= 0 && row < s.input.h && column >= 0 && column < s.input.w;
        const Index taps = contiguous ? s.filter.w - j : 1;
        const Index count = min(taps * depth_ - channel, columns.size() - done);
        const Index at = ((image * s.input.h + row) * s.input.w + column) * s.in_channels;
        inside ? copy_floats(operands_.input + at + group * depth_ + channel, to.data + done, count)
               : copy_floats(nullptr, to.data + done, count);
        done += count, j += taps;
        if (j == s.filter.w) j = 0, ++i;
      }
      if (++x == s.output.w) x = 0, ++y;
      if (y == s.output.h) y = 0, ++image;
    }
  }

  const ConvShape shape_;
  const GradientOperands operands_;
  const Index block_, pixels_, depth_, outs_, columns_, down_, across_;
  const Partials partials_;
};

}  // namespace

const GradientKernel kDirectGradient = {DirectGradient::workspace_size, DirectGradient::run};

}  // namespace torchplan::TORCHPLAN_ISA

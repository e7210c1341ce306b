// The gradient of depthwise filters. The sums of some taps stay in registers while a vector of
// channels goes through a few rows of pixels, and one load of an input serves every tap on it.
#include "kernels.h"
#include "partials.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

constexpr int kMostTaps = 7, kStrip = 4;
constexpr int kMostSums = kTileVecs == 4 ? 25 : 10;
constexpr Index kPatchFloats = 16 << 10, kLongestRow = 256;

class DepthwiseGradient {
 public:
  static Index workspace_size(const ConvShape& shape, Schedule, int) {
    return DepthwiseGradient(shape, {}).partials_.floats();
  }

  static void run(const ConvShape& s, Schedule, const GradientOperands& operands, Threads threads) {
    const DepthwiseGradient plan(s, operands);
    const Partials& partials = plan.partials_;
    const Index shares =
        min(ceil_div(s.in_channels, kLineFloats), ceil_div(threads.count, partials.splits));
    __builtin_memset(operands.workspace, 0, partials.floats() * sizeof(float));
    for_each_task(threads, partials.splits * shares, [&](Index task, Index) {
      const Range patches = part({0, plan.down_ * plan.across_}, task / shares, partials.splits);
      const Range channels = part({0, s.in_channels}, task % shares, shares, kLineFloats);
      for (Index patch = patches.begin; patch < patches.end; ++patch)
        plan.add_patch(patch, channels,
                       operands.workspace + task / shares * partials.split_floats());
    });
    partials.reduce(operands.workspace, operands.gradient, false, threads);
  }

 private:
  // Outputs, whose rows count through all images.
  struct Patch {
    Range rows, columns;
  };

  DepthwiseGradient(const ConvShape& s, const GradientOperands& operands)
      : shape_(s),
        operands_(operands),
        across_(ceil_div(s.output.w, kLongestRow)),
        down_(ceil_div(s.batch * s.output.h,
                       ceil_div(clamp(kPatchFloats / s.in_channels, 64, kLongestRow),
                                ceil_div(s.output.w, across_)))),
        partials_(1, s.filter.h * s.filter.w, s.in_channels, round_up(s.in_channels, kLineFloats),
                  down_ * across_ / 2, ceil_div(s.in_channels, kLineFloats)) {}

  void add_patch(Index index, Range channels, float* sums) const {
    const ConvShape& s = shape_;
    const Patch patch = {part({0, s.batch * s.output.h}, index / across_, down_),
                         part({0, s.output.w}, index % across_, across_)};
    const Index stride = s.dilation.w == 1 && s.stride.w <= 2 ? s.stride.w : 0;
    for (Index j = 0; j < s.filter.w; j += kMostTaps) {
      with_constant<kMostTaps>(s.filter.w - j, [&](auto taps) {
        with_constant<3>(stride + 1, [&](auto more) {
          constexpr int kRows = clamp(kMostSums / taps.value, 1, taps.value);
          for (Index channel = channels.begin; channel < channels.end; channel += kLanes) {
            for (Index i = 0; i < s.filter.h; i += kRows)
              add_taps<kRows, taps.value, more.value - 1>(patch, {i, j}, channel, sums);
          }
        });
      });
    }
  }

  // A `Stride` of 0 stands for any, with any dilation.
  template <int Rows, int Taps, int Stride>
  __attribute__((noinline)) void add_taps(Patch patch, Extent first, Index channel,
                                          float* to) const {
    const ConvShape s = shape_;
    const Index depth = s.in_channels,
                reach = (kStrip - 1) * s.stride.w + (Taps - 1) * s.dilation.w;
    const Lanes lanes(depth - channel);
    Vec sums[Rows][Taps] = {};
    Index image = patch.rows.begin / s.output.h, y = patch.rows.begin % s.output.h;
    for (Index row = patch.rows.begin; row < patch.rows.end; ++row) {
      const float* lines[Rows];
      TORCHPLAN_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const Index line = y * s.stride.h - s.padding.h + (first.h + i) * s.dilation.h;
        const bool inside = line >= 0 && line < s.input.h && first.h + i < s.filter.h;
        const Index at = (image * s.input.h + line) * s.input.w * depth + channel;
        lines[i] = inside ? operands_.input + at : nullptr;
      }
      for (Index x = patch.columns.begin; x < patch.columns.end; x += kStrip) {
        const Index left = x * s.stride.w - s.padding.w + first.w * s.dilation.w;
        const float* from = operands_.grad_output + (row * s.output.w + x) * depth + channel;
        const auto add_strip = [&](bool checks) __attribute__((always_inline)) {
          Vec grads[kStrip];
          TORCHPLAN_UNROLL
          for (int n = 0; n < kStrip; ++n)
            grads[n] = !checks || x + n < patch.columns.end ? lanes.read(from + n * depth) : Vec{};
          const auto lacks = [&](Index column) __attribute__((always_inline)) {
            return checks && std::uint64_t(left + column) >= std::uint64_t(s.input.w);
          };
          TORCHPLAN_UNROLL
          for (int i = 0; i < Rows; ++i) {
            if (!lines[i]) continue;
            Strided inputs{lines[i] + left * depth, depth};
            TORCHPLAN_UNROLL
            for (int column = 0; Stride && column < (kStrip - 1) * Stride + Taps; ++column) {
              const float* address = inputs.next();
              if (lacks(column)) continue;
              const Vec input = lanes.read(address);
              TORCHPLAN_UNROLL
              for (int n = 0; n < kStrip; ++n) {
                const int j = column - n * Stride;
                if (j >= 0 && j < Taps) add_product(sums[i][j], grads[n], input);
              }
            }
            TORCHPLAN_UNROLL
            for (int j = 0; !Stride && j < Taps; ++j) {
              TORCHPLAN_UNROLL
              for (int n = 0; n < kStrip; ++n) {
                const Index column = n * s.stride.w + j * s.dilation.w;
                if (!lacks(column))
                  add_product(sums[i][j], grads[n], lanes.read(inputs.pointer + column * depth));
              }
            }
          }
        };
        const bool inner = left >= 0 && left + reach < s.input.w && x + kStrip <= patch.columns.end;
        Stride&& inner ? add_strip(false) : add_strip(true);
      }
      if (++y == s.output.h) y = 0, ++image;
    }
    TORCHPLAN_UNROLL
    for (int i = 0; i < Rows; ++i) {
      TORCHPLAN_UNROLL
      for (int j = 0; j < Taps; ++j) {
        float* sum =
            to + ((first.h + i) * s.filter.w + first.w + j) * partials_.tap_stride + channel;
        if (first.h + i < s.filter.h) store(sum, load(sum) + sums[i][j]);
      }
    }
  }

  const ConvShape shape_;
  const GradientOperands operands_;
  const Index across_, down_;
  const Partials partials_;
};

}  // namespace

const GradientKernel kDepthwiseGradient = {DepthwiseGradient::workspace_size,
                                           DepthwiseGradient::run};

}  // namespace torchplan::TORCHPLAN_ISA

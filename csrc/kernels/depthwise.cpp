// Depthwise convolution on NHWC images. Vectors run along channels, and a strip of neighbouring
// outputs stays in registers, so that one load of an input serves every tap that reaches it.
//
//   packed filters   [channel vector][filter row][filter column][lane]
#include "kernels.h"
#include "pointwise.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

constexpr int kStrip = 8;  // with a row of seven taps and one input, that makes 16 registers

class Depthwise {
 public:
  static Index packed_size(const ConvShape& shape) {
    return shape.filter.h * shape.filter.w * round_up(shape.out_channels, kLanes);
  }

  static void pack(const ConvShape& shape, Filters filters, float* packed, Threads) {
    for (Index channel = 0; channel < shape.out_channels; channel += kLanes) {
      for (Index i = 0; i < shape.filter.h; ++i) {
        for (Index j = 0; j < shape.filter.w; ++j, packed += kLanes) {
          const float* from = filters.data + channel * filters.out_stride + i * filters.h_stride +
                              j * filters.w_stride;
          store(packed, gather(from, filters.out_stride, shape.out_channels - channel));
        }
      }
    }
  }

  static Index workspace_size(const ConvShape&, Schedule, int) { return 0; }

  // A task is a band of rows and, where there are too few of those, a share of the channels.
  static void run(const ConvShape& shape, Schedule, const ConvOperands& given, Threads threads) {
    const ConvOperands operands = resolved(given, shape);
    const Depthwise plan{shape, operands};
    const Index rows = shape.batch * shape.output.h;
    const Index across = ceil_div(shape.output.w, kStrip);
    const Index wanted = threads.count > 1 ? 2 * threads.count : 1;
    const Index bands = min(rows, wanted);
    const Index shares = min(ceil_div(wanted, bands), ceil_div(shape.out_channels * across, 64));
    for_each_task(threads, bands * shares, [&](Index task, Index) {
      const Range band = part({0, rows}, task / shares, bands);
      const Range channels = part({0, shape.out_channels}, task % shares, shares, kLineFloats);
      for (Index row = band.begin; row < band.end && channels.size() > 0; ++row) {
        for (Index index = 0; index < across; ++index) {
          plan.run_strip(row, part({0, shape.output.w}, index, across), channels);
        }
        if (operands.row_sums) plan.sum_row(row, channels);
      }
    });
  }

  const ConvShape& shape_;
  const ConvOperands& operands_;

 private:
  // Where a strip's inputs are. Rows and columns outside the image are left out.
  struct Strip {
    Index origin;   // the offset of the first window's corner, which may lie in the padding
    Range rows;     // of the filter
    Range columns;  // of the input, from that corner
    Index output, width;
  };

  void sum_row(Index row, Range channels) const {
    for_each_vector(channels.size(), [&](Index at, Index count) {
      const auto [first, stride] = output_at(operands_, row * shape_.output.w, channels.begin + at);
      Vec sum = {};
      for (Index x = 0; x < shape_.output.w; ++x) sum += load_up_to(first + x * stride, count);
      store_up_to(operands_.row_sums + row * shape_.out_channels + channels.begin + at, sum, count);
    });
  }

  void run_strip(Index row, Range xs, Range channels) const {
    const ConvShape& s = shape_;
    const Index top = row % s.output.h * s.stride.h - s.padding.h;
    const Index left = xs.begin * s.stride.w - s.padding.w;
    const Strip strip = {
        ((row / s.output.h * s.input.h + top) * s.input.w + left) * operands_.strides.input,
        {ceil_div(max(-top, 0), s.dilation.h),
         min(s.filter.h, ceil_div(max(s.input.h - top, 0), s.dilation.h))},
        {-left, s.input.w - left},
        row * s.output.w + xs.begin,
        xs.size()};
    Range whole = {channels.begin, channels.end - channels.size() % kLanes};
    if (s.dilation.w == 1 && s.stride.w <= 2 && s.filter.w % 2 && s.filter.w >= 3 &&
        s.filter.w <= 7) {
      with_constant<3>(s.filter.w / 2, [&](auto half) {
        with_constant<2>(s.stride.w, [&](auto stride) {
          run_unrolled<2 * decltype(half)::value + 1, decltype(stride)::value>(strip, whole);
        });
      });
    } else {
      whole.end = whole.begin;
    }
    run_any(strip, {whole.end, channels.end});
    if (operands_.epilogue.activation != Activation::kClamp) {
      const Pixels<float> output = output_at(operands_, strip.output, channels.begin);
      apply_step(operands_.epilogue, channels, strip.width, {output.data, output.stride},
                 residual_at(operands_, strip.output, channels.begin), output);
    }
  }

  template <int Taps, int Stride>
  __attribute__((noinline)) void run_unrolled(const Strip& strip, Range channels) const {
    constexpr int kColumns = (kStrip - 1) * Stride + Taps;
    const Index depth = operands_.strides.input,
                row_stride = shape_.dilation.h * shape_.input.w * depth;
    const Index end = min(strip.columns.end, (strip.width - 1) * Stride + Taps);
    const std::uint32_t inside = end > 0 && strip.columns.begin < end
                                     ? (1u << end) - (1u << max(strip.columns.begin, 0))
                                     : 0;
    const auto run = [&](std::uint32_t inside, Index width) __attribute__((always_inline)) {
      for (Index channel = channels.begin; channel < channels.end; channel += kLanes) {
        Vec sums[kStrip] = {};
        for (Index i = strip.rows.begin; i < strip.rows.end; ++i) {
          const float* filter = operands_.packed + (channel * shape_.filter.h + i * kLanes) * Taps;
          Vec taps[Taps];
          TORCHPLAN_UNROLL
          for (int j = 0; j < Taps; ++j) taps[j] = load(filter + j * kLanes);
          Strided<const float> inputs{operands_.input + (strip.origin + i * row_stride + channel),
                                      depth};
#pragma GCC unroll 32
          for (int column = 0; column < kColumns; ++column) {
            const float* from = inputs.next();
            if (!(inside >> column & 1)) continue;
            const Vec value = load(from);
            TORCHPLAN_UNROLL
            for (int j = 0; j < Taps; ++j) {
              const int x = (column - j) / Stride;
              if (column >= j && (column - j) % Stride == 0 && x < kStrip)
                sums[x] += value * taps[j];
            }
          }
        }
        write(sums, strip.output, width, channel, kLanes);
      }
    };
    constexpr std::uint32_t kAll = (1u << kColumns) - 1;
    inside == kAll ? run(kAll, kStrip) : run(inside, strip.width);
  }

  void run_any(const Strip& strip, Range channels) const {
    const ConvShape& s = shape_;
    for (Index channel = channels.begin; channel < channels.end; channel += kLanes) {
      const Index count = channels.end - channel, depth = operands_.strides.input,
                  step = s.stride.w * depth;
      Vec sums[kStrip] = {};
      for (Index i = strip.rows.begin; i < strip.rows.end; ++i) {
        const Index row = strip.origin + i * s.dilation.h * s.input.w * depth + channel;
        const float* filter = operands_.packed + (channel * s.filter.h + i * kLanes) * s.filter.w;
        for (Index j = 0; j < s.filter.w; ++j) {
          const Vec tap = load(filter + j * kLanes);
          const Index first = j * s.dilation.w, last = first + (kStrip - 1) * s.stride.w;
          if (first >= strip.columns.begin && last < strip.columns.end && count >= kLanes) {
            const float* from = operands_.input + (row + first * depth);
            TORCHPLAN_UNROLL
            for (int x = 0; x < kStrip; ++x) sums[x] += load(from + x * step) * tap;
            continue;
          }
          TORCHPLAN_UNROLL
          for (int x = 0; x < kStrip; ++x) {
            const Index column = x * s.stride.w + j * s.dilation.w;
            if (column < strip.columns.begin || column >= strip.columns.end) continue;
            sums[x] += load_up_to(operands_.input + (row + column * depth), count) * tap;
          }
        }
      }
      write(sums, strip.output, strip.width, channel, count);
    }
  }

  // An activation other than a clamp follows in a pass of its own, with the whole epilogue.
  TORCHPLAN_INLINE void write(const Vec (&sums)[kStrip], Index pixel, Index width, Index channel,
                              Index count) const {
    const bool clamps = operands_.epilogue.activation == Activation::kClamp;
    const Clamped step = clamps ? Clamped(operands_.epilogue, channel) : Clamped();
    const auto [residual, gap] =
        clamps ? residual_at(operands_, pixel, channel) : Pixels<const float>{};
    const auto [output, stride] = output_at(operands_, pixel, channel);
    TORCHPLAN_UNROLL
    for (int x = 0; x < kStrip; ++x) {
      if (x == width) break;
      const Vec value =
          residual ? step(sums[x], load_up_to(residual + x * gap, count)) : step(sums[x]);
      store_up_to(output + x * stride, value, count);
    }
  }
};

// Each output takes only the taps that reach it: about one in stride^2.
struct DepthwiseTransposed : Depthwise {
  // For each thread, a row of sums, and the taps of one phase.
  static Index workspace_size(const ConvShape& s, Schedule, int threads) {
    const Index taps = s.filter.h * s.filter.w * sizeof(Tap) / sizeof(float);
    return threads * (stagger(s.output.w * s.out_channels) + stagger(taps));
  }

  static void run(const ConvShape& s, Schedule, const ConvOperands& given, Threads threads) {
    const ConvOperands operands = resolved(given, s);
    const Index rows = s.batch * s.output.h, tasks = min(rows, 4 * threads.count);
    for_each_task(threads, tasks, [&](Index task, Index worker) {
      const Range band = part({0, rows}, task, tasks);
      float* sums = operands.workspace + workspace_size(s, {}, worker);
      for (Index row = band.begin; row < band.end; ++row) run_row(s, operands, row, sums);
    });
  }

 private:
  struct Tap {
    const float *row, *weights;
    Index shift;  // from an output's number in its phase to its input's column
  };

  static void run_row(const ConvShape& s, const ConvOperands& operands, Index row, float* sums) {
    const Index depth = s.out_channels, area = s.filter.h * s.filter.w;
    Tap* taps = reinterpret_cast<Tap*>(sums + stagger(s.output.w * depth));
    for (Index phase = 0; phase < s.stride.w; ++phase) {
      const Index count = list_taps(s, operands, row, phase, taps);
      for (Index x = phase, number = 0; x < s.output.w; x += s.stride.w, ++number) {
        for (Index c = 0; c < depth; c += kLineFloats) {
          __builtin_prefetch(output_at(operands, row * s.output.w + x, c).data, 1);
        }
        const auto add = [&](auto vectors, Index c, Index some) __attribute__((always_inline)) {
          Vec sum[decltype(vectors)::value] = {};
          for (const Tap* tap = taps; tap < taps + count; ++tap) {
            const Index column = number + tap->shift;
            if (column < 0 || column >= s.input.w) continue;
            TORCHPLAN_UNROLL
            for (int v = 0; v < decltype(vectors)::value; ++v) {
              const Index at = c + v * kLanes;
              sum[v] += load_up_to(tap->row + column * operands.strides.input + at, some) *
                        load(tap->weights + at * area);
            }
          }
          TORCHPLAN_UNROLL
          for (int v = 0; v < decltype(vectors)::value; ++v) {
            store_up_to(sums + x * depth + c + v * kLanes, sum[v], some);
          }
        };
        Index c = 0;
        for (; c + 4 * kLanes <= depth; c += 4 * kLanes) add(Constant<4>{}, c, kLanes);
        for (; c < depth; c += kLanes) add(Constant<1>{}, c, depth - c);
      }
    }
    apply_step(operands.epilogue, {0, depth}, s.output.w, {sums, depth},
               residual_at(operands, row * s.output.w, 0),
               output_at(operands, row * s.output.w, 0));
  }

  static Index list_taps(const ConvShape& s, const ConvOperands& operands, Index row, Index phase,
                         Tap* taps) {
    Index count = 0;
    for (Index i = 0; i < s.filter.h; ++i) {
      const Index y = row % s.output.h + s.padding.h - i * s.dilation.h;
      if (y < 0 || y % s.stride.h || y / s.stride.h >= s.input.h) continue;
      const Index first = (row / s.output.h * s.input.h + y / s.stride.h) * s.input.w;
      for (Index j = 0; j < s.filter.w; ++j) {
        const Index x = phase + s.padding.w - j * s.dilation.w;
        if (x % s.stride.w) continue;
        taps[count++] = {operands.input + first * operands.strides.input,
                         operands.packed + (i * s.filter.w + j) * kLanes, x / s.stride.w};
      }
    }
    return count;
  }
};

}  // namespace

const ConvKernel kDepthwise = kEntry<Depthwise>;
const ConvKernel kDepthwiseTransposed = kEntry<DepthwiseTransposed>;

}  // namespace torchplan::TORCHPLAN_ISA

// Depthwise convolution on NHWC images. Vectors run along channels, and a strip of neighbouring
// outputs stays in registers, so that one load of an input serves every tap that reaches it.
//
//   packed filters   [channel vector][filter row][filter column][lane]
#include "kernels.h"
#include "pointwise.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

// With a row of seven taps, an input and a mask, seven sums make 16 registers.
constexpr int kStrip = kTileVecs == 4 ? 8 : 7;
constexpr Index kStackedRows = 4;  // strips above each other, which share inputs in the first cache
constexpr Index kChunk = 256;      // channels whose sums wait for `apply_step` together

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

  static Schedule schedule(const ConvShape&, Blocking, int) { return {1, false}; }  // not used

  // A task is a band of rows and, where there are too few of those, a share of the channels.
  static void run(const ConvShape& s, Schedule, const ConvOperands& operands, Threads threads) {
    const Depthwise plan{s, resolved(operands, s)};
    const Index rows = s.batch * s.output.h, taps = s.filter.h * s.filter.w;
    threads = worth(threads, rows * s.output.w * s.out_channels * (taps + kFetchWork));
    const Index bands =
        min(rows, threads.count * (threads.count > 1 && rows >= 16 * threads.count ? 4 : 1));
    const Index shares = min(ceil_div(threads.count, bands), ceil_div(s.out_channels, kLineFloats));
    // Images that come from beyond the core's cache are walked in order, and fetched ahead.
    const Index floats = rows * s.output.w * s.out_channels * (1 + s.stride.h * s.stride.w);
    const bool streams = !operands.input_ring && floats > 2 * threads.count * caches().second;
    for_each_task(threads, bands * shares, [&](Index task, Index) {
      const Range band = part({0, rows}, task / shares, bands);
      const Range channels = part({0, s.out_channels}, task % shares, shares, kLineFloats);
      for (Index first = band.begin, count; first < band.end; first += count) {
        const Index y = first % s.output.h;
        count = next_group(min(band.end - first, s.output.h - y), streams ? 1 : kStackedRows);
        plan.run_rows(first / s.output.h, {y, y + count}, channels, streams);
      }
    });
  }

  const ConvShape& shape_;
  const ConvOperands operands_;

 private:
  // The rows of the input that one row of outputs reads. Those outside the image are left out.
  struct Rows {
    Range taps;
    Index first, down, ring;  // offsets: of the first, to the next, and where they wrap around
    Index number;             // of the output's, among all images'

    TORCHPLAN_INLINE Index after(Index offset) const {
      return offset + down >= ring ? offset + down - ring : offset + down;
    }
  };

  struct Strip {
    const Rows& rows;
    Index left;  // the first window's column, which may lie in the padding
    Index output, width;
  };

  // Leaves sums[x][kChunk], unless the epilogue fits in registers.
  using Kernel = void (*)(const Depthwise&, const Strip&, Range channels, float* sums);

  template <int Taps, int Stride, int... Less>
  static const Kernel* by_width(std::integer_sequence<int, Less...>) {
    static constexpr Kernel kKernels[] = {run_unrolled<Taps, Stride, Less + 1>...};
    return kKernels;
  }

  // A kernel for each width of strip, or null.
  const Kernel* unrolled() const {
    const ConvShape& s = shape_;
    const Kernel* kernels = nullptr;
    if (s.dilation.w == 1 && s.stride.w <= 2 && s.filter.w % 2 && s.filter.w >= 3 &&
        s.filter.w <= 7) {
      with_constant<3>(s.filter.w / 2, [&](auto half) {
        with_constant<2>(s.stride.w, [&](auto stride) {
          kernels = by_width<2 * decltype(half)::value + 1, decltype(stride)::value>(
              std::make_integer_sequence<int, kStrip>{});
        });
      });
    }
    return kernels;
  }

  Rows rows_of(Index image, Index y) const {
    const ConvShape& s = shape_;
    const Index top = y * s.stride.h - s.padding.h, floats = s.input.w * operands_.strides.input;
    const Range taps = {ceil_div(max(-top, 0), s.dilation.h),
                        min(ceil_div(max(s.input.h - top, 0), s.dilation.h), s.filter.h)};
    const Index ring = operands_.input_ring ? operands_.input_ring : s.batch * s.input.h;
    return {taps, (image * s.input.h + top + taps.begin * s.dilation.h) % ring * floats,
            s.dilation.h * floats, ring * floats, image * s.output.h + y};
  }

  // The outputs `xs`, and those of their inputs that neither the row above nor the left has read.
  // GCC drops a call that only prefetches, so this must be inlined.
  TORCHPLAN_INLINE void fetch(const Rows& rows, Range xs, Range channels) const {
    const ConvShape& s = shape_;
    const auto lines = [&](const float* first, Index pixels, Index stride)
                           __attribute__((always_inline)) {
                             for (; pixels > 0; --pixels, first += stride) {
                               for (Index at = channels.begin; at < channels.end; at += kLineFloats)
                                 __builtin_prefetch(first + at, 0, 2);
                             }
                           };
    const Index stride = operands_.strides.input;
    const Index column = xs.begin * s.stride.w + s.filter.w / 2;
    for (Index i = max(rows.taps.size() - s.stride.h, 0); i < rows.taps.size(); ++i) {
      lines(operands_.input + (rows.first + i * rows.down + column * stride),
            xs.size() * s.stride.w, stride);
    }
    lines(output_at(operands_, rows.number * s.output.w + xs.begin, 0).data, xs.size(),
          operands_.strides.output);
  }

  void run_rows(Index image, Range ys, Range channels, bool streams) const {
    const ConvShape& s = shape_;
    const Kernel* kernels = unrolled();
    Rows rows[kStackedRows];
    for (Index y = ys.begin; y < ys.end; ++y) rows[y - ys.begin] = rows_of(image, y);
    const Index strips = ceil_div(s.output.w, kStrip), narrow = s.output.w / strips,
                wider = s.output.w % strips;
    for (Index strip = 0, x = 0; strip < strips; ++strip) {
      const Index width = narrow + (strip < wider), left = x * s.stride.w - s.padding.w;
      if (streams) fetch(rows[0], {x + width, x + 2 * width}, channels);
      for (Index index = 0; index * kChunk < channels.size(); ++index) {
        for (const Rows* row = rows; row < rows + ys.size(); ++row) {
          run_strip(kernels, {*row, left, row->number * s.output.w + x, width},
                    piece(channels, index, kChunk), x > 0);
        }
      }
      x += width;
    }
  }

  TORCHPLAN_INLINE void run_strip(const Kernel* kernels, const Strip& strip, Range channels,
                                  bool resumes) const {
    const ConvShape& s = shape_;
    alignas(64) float sums[kStrip * kChunk];
    const Index centre = strip.left + s.filter.w / 2;
    const bool unrolls =
        kernels && centre >= 0 && centre + (strip.width - 1) * s.stride.w < s.input.w;
    unrolls ? kernels[strip.width - 1](*this, strip, channels, sums)
            : run_any(strip, channels, sums);
    if (!unrolls || !fits_in_registers(operands_.epilogue)) {
      apply_step(operands_.epilogue, channels, strip.width, {sums, kChunk},
                 residual_at(operands_, strip.output, channels.begin),
                 output_at(operands_, strip.output, channels.begin));
    }
    if (operands_.row_sums)
      add_up(strip, channels, operands_.row_sums + strip.rows.number * s.out_channels, resumes);
  }

  // Every window's centre is in a column of the image.
  template <int Taps, int Stride, int Width>
  static void run_unrolled(const Depthwise& plan, const Strip& strip, Range channels, float* rest) {
    constexpr int kColumns = (Width - 1) * Stride + Taps;
    const auto& [s, operands] = plan;
    const Index stride = operands.strides.input, area = s.filter.h * Taps;
    const Range columns = {-strip.left, s.input.w - strip.left};
    const Rows rows = strip.rows;
    const float* const first = operands.input + strip.left * stride;
    const float* const filters = operands.packed + rows.taps.begin * Taps * kLanes;
    const Pointwise step = operands.epilogue;
    const Pixels<const float> residual = residual_at(operands, strip.output, 0);
    const Pixels<float> output = output_at(operands, strip.output, 0);
    for (Index channel = channels.begin; channel < channels.end; channel += kLanes) {
      const Lanes lanes(channels.end - channel);
      const float* filter = filters + channel * area;
      Vec sums[Width][1] = {};
      for (Index left = rows.taps.size(), row = rows.first; left > 0;
           --left, row = rows.after(row)) {
        Vec taps[Taps];
        TORCHPLAN_UNROLL
        for (int j = 0; j < Taps; ++j) taps[j] = load(filter), filter += kLanes;
        Strided inputs{first + channel + row, 3 * stride};
        const float* from = nullptr;
#pragma GCC unroll 32
        for (int column = 0; column < kColumns; ++column) {
          if (column % 3 == 0) from = inputs.next();  // an address can add one stride or two
          if (column < Taps / 2 && column < columns.begin) continue;
          if (column >= kColumns - Taps / 2 && column >= columns.end) break;
          const Vec value = lanes.read(from + column % 3 * stride);
          TORCHPLAN_UNROLL
          for (int j = 0; j < Taps; ++j) {
            const int x = (column - j) / Stride;
            if (column >= j && (column - j) % Stride == 0 && x < Width)
              add_product(sums[x][0], value, taps[j]);
          }
        }
      }
      if (fits_in_registers(step)) {
        finish_tile(sums, step, channel, lanes, from_pixel(residual, 0, channel),
                    {output.data + channel, output.stride});
        continue;
      }
      TORCHPLAN_UNROLL
      for (int x = 0; x < Width; ++x)
        store(rest + x * kChunk + (channel - channels.begin), sums[x][0]);
    }
  }

  void run_any(const Strip& strip, Range channels, float* to) const {
    const ConvShape& s = shape_;
    const Index stride = operands_.strides.input, step = s.stride.w * stride;
    for (Index channel = channels.begin; channel < channels.end; channel += kLanes, to += kLanes) {
      const Lanes lanes(channels.end - channel);
      Vec sums[kStrip] = {};
      Index row = strip.rows.first;
      for (Index i = strip.rows.taps.begin; i < strip.rows.taps.end;
           ++i, row = strip.rows.after(row)) {
        const float* filter = operands_.packed + (channel * s.filter.h + i * kLanes) * s.filter.w;
        for (Index j = 0; j < s.filter.w; ++j) {
          const Vec tap = load(filter + j * kLanes);
          const Index first = strip.left + j * s.dilation.w;
          Strided inputs{operands_.input + (row + first * stride + channel), step};
          const auto add = [&](bool checks) __attribute__((always_inline)) {
            TORCHPLAN_UNROLL
            for (int x = 0; x < kStrip; ++x) {
              const float* from = inputs.next();
              const Index column = first + x * s.stride.w;
              if (!checks || (column >= 0 && column < s.input.w)) sums[x] += lanes.read(from) * tap;
            }
          };
          first >= 0 && first + (kStrip - 1) * s.stride.w < s.input.w ? add(false) : add(true);
        }
      }
      TORCHPLAN_UNROLL
      for (int x = 0; x < kStrip; ++x) store(to + x * kChunk, sums[x]);
    }
  }

  // A row's strips are added from left to right, while they are in the first-level cache.
  void add_up(const Strip& strip, Range channels, float* row_sums, bool resumes) const {
    with_constant<kStrip>(strip.width, [&](auto width) {
      for_each_vector(channels.size(), [&](Index at, Index count) __attribute__((always_inline)) {
        const auto [first, stride] = output_at(operands_, strip.output, at += channels.begin);
        Vec sum = resumes ? load_up_to(row_sums + at, count) : Vec{};
        TORCHPLAN_UNROLL
        for (int x = 0; x < width.value; ++x) sum += load_up_to(first + x * stride, count);
        store_up_to(row_sums + at, sum, count);
      });
    });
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
    auto* run_row = run_any_row;
    if (s.stride.w == 2 && s.dilation.w == 1 && s.filter.w <= 7 && s.padding.w >= 0) {
      with_constant<7>(s.filter.w, [&](auto taps) {
        run_row = s.padding.w % 2 ? run_doubled_row<taps.value, 1> : run_doubled_row<taps.value, 0>;
      });
    }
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

  // Calls body(filter row, the input's row) for those that reach a row of outputs.
  template <class Body>
  static void for_each_row(const ConvShape& s, const ConvOperands& operands, Index row, Body body) {
    for (Index i = 0; i < s.filter.h; ++i) {
      const Index y = row % s.output.h + s.padding.h - i * s.dilation.h;
      if (y < 0 || y % s.stride.h || y / s.stride.h >= s.input.h) continue;
      const Index first = (row / s.output.h * s.input.h + y / s.stride.h) * s.input.w;
      body(i, operands.input + first * operands.strides.input);
    }
  }

  // At stride 2, in strips that stay in registers. `Odd` is the padding's last bit.
  template <int Taps, int Odd>
  static void run_doubled_row(const ConvShape& s, const ConvOperands& operands, Index row,
                              float* rest) {
    constexpr int kWidth = 8, kBefore = (Taps - 1) / 2;
    const Index depth = s.out_channels, stride = operands.strides.input, area = s.filter.h * Taps;
    const Pointwise step = operands.epilogue;
    Tap *const lines = reinterpret_cast<Tap*>(rest + stagger(s.output.w * depth)), *end = lines;
    for_each_row(s, operands, row, [&](Index i, const float* inputs) {
      *end++ = {inputs, operands.packed + i * Taps * kLanes, 0};
    });
    for (Index x = 0; x < s.output.w; x += kWidth) {
      const Index left = (x + s.padding.w) / 2 - kBefore, width = min(kWidth, s.output.w - x);
      const Pixels<const float> residual = residual_at(operands, row * s.output.w + x, 0);
      const Pixels<float> output = output_at(operands, row * s.output.w + x, 0);
      const bool in_registers = width == kWidth && fits_in_registers(step);
      for (Index channel = 0; channel < depth; channel += kLanes) {
        const Lanes lanes(depth - channel);
        Vec sums[kWidth][1] = {};
        prefetch<kWidth, kLanes>(from_pixel(output, kWidth, channel));
        for (const Tap* line = lines; line < end; ++line) {
          Strided inputs{line->row + left * stride + channel, stride};
          TORCHPLAN_UNROLL
          for (int column = 0; column <= kBefore + (kWidth - 1 + Odd) / 2; ++column) {
            const float* from = inputs.next();
            if (std::uint64_t(left + column) >= std::uint64_t(s.input.w)) continue;
            const Vec value = lanes.read(from);
            TORCHPLAN_UNROLL
            for (int j = 0; j < Taps; ++j) {
              const int at = 2 * (column - kBefore) + j - Odd;
              if (at >= 0 && at < kWidth)
                add_product(sums[at][0], value, load(line->weights + channel * area + j * kLanes));
            }
          }
        }
        if (in_registers) {
          finish_tile(sums, step, channel, lanes, from_pixel(residual, 0, channel),
                      from_pixel(output, 0, channel));
          continue;
        }
        TORCHPLAN_UNROLL
        for (int at = 0; at < kWidth; ++at) {
          if (at < width) lanes.write(rest + at * depth + channel, sums[at][0]);
        }
      }
      if (!in_registers) apply_step(step, {0, depth}, width, {rest, depth}, residual, output);
    }
  }

  static void run_any_row(const ConvShape& s, const ConvOperands& operands, Index row,
                          float* sums) {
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
    for_each_row(s, operands, row, [&](Index i, const float* inputs) {
      for (Index j = 0; j < s.filter.w; ++j) {
        const Index x = phase + s.padding.w - j * s.dilation.w;
        if (x % s.stride.w) continue;
        taps[count++] = {inputs, operands.packed + (i * s.filter.w + j) * kLanes, x / s.stride.w};
      }
    });
    return count;
  }
};

}  // namespace

const ConvKernel kDepthwise = kEntry<Depthwise, true>;
const ConvKernel kDepthwiseTransposed = kEntry<DepthwiseTransposed>;

}  // namespace torchplan::TORCHPLAN_ISA

// Linear layers and convolutions in the formats of quantize.h. All threads round the input once. A
// tile then finds its pixels through a table, and adds the sums of each block to floats.
//
//   inputs    [pixel][block]: the scale, the sums' first value, words
//   weights   [panel][tap][block]: kPanelWidth scales, perhaps as many first values,
//   [word][kPanelWidth] table     [row][tap]
#include <type_traits>

#include "kernels.h"
#include "product.h"
#include "quantize.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

constexpr Index kHeader = 2, kGatheredPixels = kTileRows;
constexpr Index kFinishedRows = 2 * kTileRows, kTotals = kFinishedRows * kPanelWidth;

constexpr Index taps_of(const ConvShape& s) { return s.filter.h * s.filter.w; }

// Whether each output reads one pixel. Only those are then rounded, in the outputs' order.
constexpr bool is_pointwise(const ConvShape& s) {
  return taps_of(s) == 1 && s.padding.h == 0 && s.padding.w == 0 &&
         (s.output.h - 1) * s.stride.h < s.input.h && (s.output.w - 1) * s.stride.w < s.input.w;
}

constexpr Index rounded_pixels(const ConvShape& s) {
  return is_pointwise(s) ? rows_of(s) : s.batch * s.input.h * s.input.w;
}

// The table for some rows. The pixel after the last is zero, and stands for the padding.
void list_windows(const ConvShape& s, Range rows, Pixels<const float> inputs, const float** table) {
  if (is_pointwise(s)) {
    for (Index row = rows.begin; row < rows.end; ++row)
      *table++ = inputs.data + row * inputs.stride;
    return;
  }
  const float* zero = inputs.data + rounded_pixels(s) * inputs.stride;
  Index x = rows.begin % s.output.w, y = rows.begin / s.output.w % s.output.h;
  Index image = rows.begin / (s.output.w * s.output.h);
  for (Index row = rows.begin; row < rows.end; ++row) {
    for (Index i = 0; i < s.filter.h; ++i) {
      const Index down = y * s.stride.h - s.padding.h + i * s.dilation.h;
      for (Index j = 0; j < s.filter.w; ++j) {
        const Index across = x * s.stride.w - s.padding.w + j * s.dilation.w;
        const bool inside = down >= 0 && down < s.input.h && across >= 0 && across < s.input.w;
        const Index pixel = (image * s.input.h + down) * s.input.w + across;
        *table++ = inside ? inputs.data + pixel * inputs.stride : zero;
      }
    }
    if (++x == s.output.w) x = 0, ++y;
    if (y == s.output.h) y = 0, ++image;
  }
}

// Fetches the next panel, a share of it with each block of each tile.
struct Pace {
  std::uintptr_t address;
  Index bytes;

  TORCHPLAN_INLINE void advance() {
    const std::uintptr_t end = address + bytes;
#pragma GCC unroll 1
    do __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    while ((address += 4 * kLineFloats) < end);
    address = end;
  }
};

template <class Format>
class Quantized {
  using Sum = typename Format::Sum;
  static constexpr Index kGroup = Format::kFields * kLanes, kGroups = Format::kBlock / kGroup;
  static constexpr Index kGroupWeights = kLanes * kPanelWidth / Format::kShared;
  static constexpr int kWeightBits = 16 / Format::kShared, kRows = Format::kRows;
  static constexpr Index kPanelHeader = Format::kWords * kPanelWidth;

 public:
  static Index packed_size(const ConvShape& s) { return Panels::count(s) * panel_floats(s); }

  static void pack(const ConvShape& s, Filters filters, float* packed, Threads threads) {
    const Threads team = worth(threads, kFetchWork * packed_size(s));
    for_each_task(team, Panels::count(s), [&](Index panel, Index) {
      float* to = packed + panel * panel_floats(s);
      __builtin_memset(to, 0, panel_floats(s) * sizeof(float));
      const Range outs = piece({0, s.out_channels}, panel, kPanelWidth);
      for (Index tap = 0; tap < taps_of(s); ++tap) {
        const float* corner = filters.data + tap / s.filter.w * filters.h_stride +
                              tap % s.filter.w * filters.w_stride;
        for (Index block = 0; block < blocks_of(s); ++block) {
          const Range ins = piece({0, s.in_channels}, block, Format::kBlock);
          for (Index out = outs.begin; out < outs.end; ++out) {
            pack_block(corner + out * filters.out_stride + ins.begin * filters.in_stride,
                       filters.in_stride, ins.size(), out - outs.begin, to);
          }
          to += kPanelHeader + ceil_div(ins.size(), kGroup) * kGroupWeights;
        }
      }
    });
  }

  // A block's inputs stay in the second-level cache, as in the plain method.
  static Method method(const ConvShape& s) {
    const Index rows = max(rows_of(s), 1), taps = taps_of(s);
    const Index reach = pixel_floats(s) * min(s.stride.h * s.stride.w, taps) + 2 * taps;
    const Index blocks = ceil_div(rows, clamp(caches().second / 2 / reach, 66, 264));
    const Index table = 2 * taps * ceil_div(rows, blocks);
    return {blocks,
            rows <= kTileRows ? 8 : 1,
            1,
            kTotals + max(table, kGatheredPixels * s.in_channels),
            multiply_strip,
            (rounded_pixels(s) + 1) * pixel_floats(s),
            rounded_pixels(s),
            round_pixels};
  }

 private:
  static Index groups_of(const ConvShape& s) { return ceil_div(s.in_channels, kGroup); }
  static Index blocks_of(const ConvShape& s) { return ceil_div(s.in_channels, Format::kBlock); }
  static Index pixel_floats(const ConvShape& s) {
    return blocks_of(s) * kHeader + groups_of(s) * kLanes;
  }
  static Index panel_floats(const ConvShape& s) {
    return taps_of(s) * (blocks_of(s) * kPanelHeader + groups_of(s) * kGroupWeights);
  }

  static TORCHPLAN_INLINE void copy_groups(const float* from, Index stride, Index count,
                                           float* to) {
    for (Index at = 0; at < round_up(count, kGroup); at += kLanes)
      store(to + at, at < count ? gather(from + at * stride, stride, count - at) : Vec{});
  }

  // Of the vectors that a block's weights would fill, each kShared in a row share one.
  static void pack_block(const float* from, Index stride, Index count, Index column, float* to) {
    float dense[Format::kBlock];
    copy_groups(from, stride, count, dense);
    Word* words = reinterpret_cast<Word*>(to) + kPanelHeader + column % kLanes;
    const auto take = [&](IntVec group) {
      constexpr std::uint32_t kMask = ((1u << kWeightBits) - 1) * 0x10001;
      const Bits fields = (Bits)(group ^ Format::kBias) & kMask;
      for (int step = 0; step < kLanes; ++step) {
        const std::uint32_t vector = step * kTileVecs + column / kLanes;
        words[vector / Format::kShared * kLanes] |= fields[step]
                                                    << vector % Format::kShared * kWeightBits;
      }
      words += kGroupWeights;
    };
    const Index groups = ceil_div(count, kGroup);
    to[column] = scale_of<Format, Format::kWeights>(dense, groups);
    const Word first = quantize<Format>(dense, groups, to[column], take);
    if (Format::kWords > 1) reinterpret_cast<Word*>(to)[kPanelWidth + column] = first;
  }

  static TORCHPLAN_INLINE IntVec read_weights(const float* group, int vector) {
    const IntVec all = (IntVec)load(group + vector / Format::kShared * kLanes);
    if constexpr (Format::kShared == 1) return all;
    const int above = 16 - kWeightBits - vector % Format::kShared * kWeightBits;
    return (IntVec)((Shorts)((WrappingShorts)all << above) >> (16 - kWeightBits));
  }

  // Calls body(floats, groups, the block's place) for each block of some pixels.
  template <class Body>
  static TORCHPLAN_INLINE void for_each_block(Pixels<const float> pixels, Index count,
                                              Index channels, float* to, Body body) {
    float padded[Format::kBlock];
    for (; count > 0; --count, pixels.data += pixels.stride) {
      const float* from = pixels.data;
      Index left = channels;
      for (; left >= Format::kBlock; left -= Format::kBlock, from += Format::kBlock)
        body(from, kGroups, to), to += kHeader + kGroups * kLanes;
      if (left % kGroup) copy_groups(from, 1, left, padded), from = padded;
      const Index groups = ceil_div(left, kGroup);
      if (groups) body(from, groups, to), to += kHeader + groups * kLanes;
    }
  }

  // In two passes, whose chains of instructions are short enough to overlap.
  static void round_some(Pixels<const float> pixels, Index count, Index channels, float* first) {
    for_each_block(pixels, count, channels, first,
                   [](const float* from, Index groups, float* to) __attribute__((always_inline)) {
                     *to = scale_of<Format, Format::kInputs>(from, groups);
                   });
    for_each_block(pixels, count, channels, first,
                   [](const float* from, Index groups, float* to) __attribute__((always_inline)) {
                     float* words = to + kHeader;
                     const auto take = [&](IntVec group) {
                       store(words, (Vec)group), words += kLanes;
                     };
                     reinterpret_cast<Word*>(to)[1] = quantize<Format>(from, groups, *to, take);
                   });
  }

  static void round_pixels(const ConvShape& s, const ConvOperands& operands, Range pixels,
                           Scratch scratch) {
    const Index channels = s.in_channels, each = pixel_floats(s);
    const bool skips = is_pointwise(s) && rows_of(s) != s.batch * s.input.h * s.input.w;
    for (Index pixel = pixels.begin, count; pixel < pixels.end; pixel += count) {
      count = skips ? 1 : min(kGatheredPixels, pixels.end - pixel);
      Index first = pixel;
      if (skips) {
        const Index line = pixel / s.output.w;
        first = (line / s.output.h * s.input.h + line % s.output.h * s.stride.h) * s.input.w +
                pixel % s.output.w * s.stride.w;
      }
      Pixels<const float> from = {scratch.floats, channels};
      if (operands.gather) {
        gather_block(*operands.gather, {first, first + count}, {0, channels},
                     {scratch.floats, channels});
      } else {
        from = from_pixel<const float>({operands.input, operands.strides.input}, first);
      }
      round_some(from, count, channels, scratch.shared + pixel * each);
    }
    if (pixels.end == rounded_pixels(s))
      __builtin_memset(scratch.shared + pixels.end * each, 0, each * sizeof(float));
  }

  static TORCHPLAN_INLINE IntVec splat_word(const float* from) {
    return IntVec{} + *reinterpret_cast<const Word*>(from);
  }

  // Adds one block to totals[Rows][kPanelWidth], and moves the pointers on to the next.
  template <int Rows>
  static TORCHPLAN_INLINE void add_block(const float* (&rows)[Rows], const float*& weights,
                                         Index groups, float* totals) {
    Sum sums[Rows][kTileVecs];
    TORCHPLAN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      TORCHPLAN_UNROLL
      for (int v = 0; v < kTileVecs; ++v) {
        sums[r][v] = Format::kBias || Format::kWords > 1 ? (Sum)splat_word(rows[r] + 1) : Sum{};
        if (Format::kWords > 1) sums[r][v] += (Sum)load(weights + kPanelWidth + v * kLanes);
      }
    }
    const float* scales = weights;
    weights += kPanelHeader;
    Index at = kHeader;
    const auto add_group = [&]() __attribute__((always_inline)) {
#if defined(TORCHPLAN_WIDE) || defined(__SANITIZE_ADDRESS__)
#pragma GCC unroll 1  // or these builds take over ten minutes to compile
#else
      TORCHPLAN_UNROLL
#endif
      for (int step = 0; step < kLanes; step += Format::kWords) {
        Columns columns[Format::kWords];
        TORCHPLAN_UNROLL
        for (int v = 0; v < Format::kWords * kTileVecs; ++v)
          columns[v / kTileVecs][v % kTileVecs] = read_weights(weights, step * kTileVecs + v);
        TORCHPLAN_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const float* words = rows[r] + at + step;
          const IntVec inputs[] = {splat_word(words), splat_word(words + Format::kWords - 1)};
          Format::add(sums[r], columns, inputs);
        }
      }
      weights += kGroupWeights, at += kLanes;
    };
    if constexpr (kGroups == 2) {  // which gains 4%. Unrolling more loses as much
      add_group();
      if (groups > 1) add_group();
    } else {
      groups = min(groups, kGroups);
      asm("" : "+r"(groups));
      do add_group();
      while (--groups);
    }
    TORCHPLAN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec scale = splat(*rows[r]);
      TORCHPLAN_UNROLL
      for (int v = 0; v < kTileVecs; ++v) {
        float* total = totals + r * kPanelWidth + v * kLanes;
        store(total, load(total) + Format::total(sums[r][v]) * (load(scales + v * kLanes) * scale));
      }
      rows[r] += at;
    }
  }

  template <int Rows>
  __attribute__((noinline)) static void multiply_tile(const float* const* table, Index taps,
                                                      Index groups, const float* weights,
                                                      float* totals, Pace& progress) {
    RegisterTile<Rows, kTileVecs>().write(totals, kPanelWidth);
    Pace pace = progress;
    for (Index tap = 0; tap < taps; ++tap) {
      const float* rows[Rows];
      TORCHPLAN_UNROLL
      for (int r = 0; r < Rows; ++r) rows[r] = table[r * taps + tap];
      for (Index left = groups; left > 0; left -= kGroups)
        pace.advance(), add_block(rows, weights, left, totals);
    }
    progress = pace;
  }

  // The note is the end of the block that the table is for.
  static void multiply_strip(const Strip& strip, Scratch scratch) {
    const ConvShape& s = strip.shape;
    const Index taps = taps_of(s), groups = groups_of(s), each = panel_floats(s);
    const Index rounds = ceil_div(strip.rows.size(), kRows) * taps * blocks_of(s);
    const float** table = reinterpret_cast<const float**>(scratch.floats + kTotals);
    if (*scratch.note != strip.rows.end)
      list_windows(s, strip.rows, {scratch.shared, pixel_floats(s)}, table);
    *scratch.note = strip.rows.end;
    for (Index panel = strip.panels.begin; panel < strip.panels.end; ++panel) {
      const float* weights = strip.operands.packed + panel * each;
      const Range outs = piece(strip.outs, panel - strip.panels.begin, kPanelWidth);
      const bool last = panel + 1 == Panels::count(s);
      Pace pace = {std::uintptr_t(weights + each * !last), ceil_div(4 * each, rounds) * !last};
      for (Index index = 0; index * kFinishedRows < strip.rows.size(); ++index) {
        const Range rows = piece(strip.rows, index, kFinishedRows);
        for (Index row = rows.begin, height; row < rows.end; row += height) {
          height = next_group(rows.end - row, kRows);
          with_constant<kRows>(height, [&](auto tile) __attribute__((always_inline)) {
            strip.expect<tile.value>(row, outs.begin);
            multiply_tile<tile.value>(table + (row - strip.rows.begin) * taps, taps, groups,
                                      weights, scratch.floats + (row - rows.begin) * kPanelWidth,
                                      pace);
          });
        }
        strip.finish_sums(rows, outs, scratch.floats);
      }
    }
  }
};

template <class Format, class Kernel = Quantized<Format>>
constexpr ConvKernel kQuantized = product_kernel<Kernel::method>(Kernel::packed_size, Kernel::pack);

}  // namespace

const ConvKernel kInt16 = kQuantized<std::conditional_t<kLanes == 8, Int16Crossed, Int16>>;
const ConvKernel kInt16Vnni = kQuantized<Int16Vnni>;
const ConvKernel kInt8 = kQuantized<Int8>, kInt8Vnni = kQuantized<Int8Vnni>;
const ConvKernel kWeights8 = kQuantized<Weights<8>>, kWeights4 = kQuantized<Weights<4>>;
const ConvKernel kBfloat16 = kQuantized<Bfloat16>;

}  // namespace torchplan::TORCHPLAN_ISA
